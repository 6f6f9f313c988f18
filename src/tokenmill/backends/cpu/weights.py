"""A model's weights, packed into blocks of memory."""

import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu import packed_cache
from tokenmill.backends.cpu.memory import CACHE_LINE, allocate, round_up
from tokenmill.backends.cpu.packing import pack, packed_size
from tokenmill.contracts.backend import WeightPart, WeightSource
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.weights import WeightSpecs, unstacked
from tokenmill.system.progress import progress_bar


class PlacedPart(NamedTuple):
    part: WeightPart
    columns: int
    place: slice
    """Its bytes in the block."""


class WeightLayout:
    """Where each vector lies in one block of memory, and each part of each matrix."""

    def __init__(self, specs: WeightSpecs, source: WeightSource) -> None:
        self.specs = specs
        self.size = 0
        self.vectors: dict[str, slice] = {}
        self.matrices: dict[str, list[PlacedPart]] = {}
        """Plain matrices, and the members of stacks."""
        self.stacks: dict[str, list[str]] = {}
        """The names of each stack's members."""
        self.range_ends: list[int] = []
        """Each vector and matrix has a range of bytes, from the end of the one before."""
        for name, spec in specs.items():
            if spec.columns is None:
                self.vectors[name] = self._reserve(4 * spec.rows * (spec.members or 1))
                self.range_ends.append(self.size)
                continue
            if spec.members is not None:
                self.stacks[name] = [spec.member(index)[0] for index in range(spec.members)]
            for matrix in self.stacks.get(name, [name]):
                self.matrices[matrix] = [
                    self._place(part, spec.columns) for part in source.parts(matrix)
                ]
                self.range_ends.append(self.size)

    def __contains__(self, name: str) -> bool:
        return name in self.specs or name in self.matrices

    def cache_key(self, digest: str) -> str:
        """Changes with the weights' values, which `digest` stands for, and with the layout."""
        describe = cache(repr)  # Thousands of experts share a few formats.
        parts = [
            (placed.part.rows, describe(placed.part.format))
            for matrix in self.matrices.values()
            for placed in matrix
        ]
        return hashlib.sha256(repr((digest, self.specs, parts)).encode()).hexdigest()

    def _place(self, part: WeightPart, columns: int) -> PlacedPart:
        return PlacedPart(
            part, columns, self._reserve(packed_size(part.format, part.rows, columns))
        )

    def _reserve(self, size: int) -> slice:
        place = slice(self.size, self.size + size)
        self.size += round_up(size, CACHE_LINE)
        return place


class PackedWeights:
    """The model's block comes from the packed cache, or else is packed and saved there.

    Adapters have a second block that is not cached, so that any set of them shares one entry.
    """

    def __init__(self, plan: ModelPlan, source: WeightSource, nodes: Sequence[int] = ()) -> None:
        adapters = {name: spec for name, spec in plan.weights.items() if spec.role == "adapter"}
        own = {name: spec for name, spec in plan.weights.items() if name not in adapters}
        digest = source.digest()
        self.layouts = [WeightLayout(own, source), WeightLayout(adapters, source)]
        self.blocks = [allocate(layout.size, nodes) for layout in self.layouts]
        self.entry = _read_or_pack(self.layouts[0], source, digest, self.blocks[0])
        """The file in the packed cache, if there is one."""
        _pack(self.layouts[1], source, self.blocks[1])


def _read_or_pack(
    layout: WeightLayout, source: WeightSource, digest: str | None, block: NDArray[np.uint8]
) -> Path | None:
    if digest is None:
        _pack(layout, source, block)
        return None
    key = layout.cache_key(digest)
    if not packed_cache.read(key, block, layout.range_ends, source.description):
        _pack(layout, source, block)
        if not packed_cache.write(key, block, layout.range_ends, source.description):
            return None
    return packed_cache.entry_path(key)


def _pack(layout: WeightLayout, source: WeightSource, block: NDArray[np.uint8]) -> None:
    for name, place in layout.vectors.items():
        members = unstacked({name: layout.specs[name]})
        np.concatenate(list(map(source.vector, members)), out=block[place].view(np.float32))
    with progress_bar("Packing weights", len(block), "B", shown=bool(layout.specs)) as progress:
        for name, parts in layout.matrices.items():
            for part, _, place in parts:
                unfilled = block[place]
                for packed in map(pack, part.slabs()):
                    unfilled[: len(packed)] = packed
                    unfilled = unfilled[len(packed) :]
                    progress.update(len(packed))
                assert len(unfilled) == 0, f"the loader gave too few rows of {name}"
