"""All of a model's weights, packed into one block of memory."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu import packed_cache
from tokenmill.backends.cpu.memory import CACHE_LINE, allocate, round_up
from tokenmill.backends.cpu.packing import native_format, pack, packed_size
from tokenmill.contracts.backend import WeightPart, WeightSource
from tokenmill.contracts.batch import F32, I32
from tokenmill.contracts.progress import progress_bar
from tokenmill.ir.plan import ModelPlan, WeightSpec
from tokenmill.native import _native


@dataclass(frozen=True)
class PackedPart:
    rows: slice
    matrix: _native.Matrix
    order: I32 | None


class WeightLayout:
    """Where each vector lies, and each part of each matrix."""

    def __init__(self, specs: Mapping[str, WeightSpec], source: WeightSource) -> None:
        self.size = 0
        self.vectors: dict[str, slice] = {}
        self.matrices: dict[str, list[tuple[WeightPart, slice]]] = {}
        for name, spec in specs.items():
            if spec.columns is None:
                self.vectors[name] = self._reserve(4 * spec.rows)
                continue
            self.matrices[name] = [
                (part, self._reserve(packed_size(part.format, part.rows, spec.columns)))
                for part in source.parts(name)
            ]

    def _reserve(self, size: int) -> slice:
        place = slice(self.size, self.size + size)
        self.size += round_up(size, CACHE_LINE)
        return place


class PackedWeights:
    """Adapters lie apart and are not cached, so that any set of them shares the model's entry."""

    def __init__(self, plan: ModelPlan, source: WeightSource, nodes: Sequence[int] = ()) -> None:
        adapters = {name: spec for name, spec in plan.weights.items() if spec.role == "adapter"}
        own = {name: spec for name, spec in plan.weights.items() if name not in adapters}
        model = _Block(own, source, source.digest(), nodes)
        self.entry = model.entry
        """The file in the packed cache, if there is one."""
        adapter_block = _Block(adapters, source, None, nodes)
        self._block_of = dict.fromkeys(own, model) | dict.fromkeys(adapters, adapter_block)

    def vector(self, name: str) -> F32:
        return self._block_of[name].vector(name)

    def parts(self, name: str) -> list[PackedPart]:
        return self._block_of[name].parts(name)


class _Block:
    """Read from the packed cache, or else packed from the source and saved there."""

    def __init__(
        self,
        specs: Mapping[str, WeightSpec],
        source: WeightSource,
        digest: str | None,
        nodes: Sequence[int],
    ) -> None:
        self._specs = specs
        self._layout = layout = WeightLayout(specs, source)
        self._data = allocate(layout.size, nodes)
        self.entry: Path | None = None
        if digest is None:
            self._pack(source)
            return
        identity = repr((digest, specs, layout.vectors, layout.matrices))
        key = hashlib.sha256(identity.encode()).hexdigest()
        if not packed_cache.read(key, self._data, source.description):
            self._pack(source)
            if not packed_cache.write(key, self._data, source.description):
                return
        self.entry = packed_cache.entry_path(key)

    def vector(self, name: str) -> F32:
        return self._data[self._layout.vectors[name]].view(np.float32)

    def parts(self, name: str) -> list[PackedPart]:
        parts, start = [], 0
        columns = self._specs[name].columns or 0
        for part, place in self._layout.matrices[name]:
            matrix = _native.Matrix(
                self._data[place], native_format(part.format), part.rows, columns
            )
            parts.append(PackedPart(slice(start, start + part.rows), matrix, part.order))
            start += part.rows
        return parts

    def _pack(self, source: WeightSource) -> None:
        for name in self._layout.vectors:
            self.vector(name)[:] = source.vector(name)
        with progress_bar(
            "Packing weights", len(self._data), "B", shown=bool(self._specs)
        ) as progress:
            for name, parts in self._layout.matrices.items():
                for part, place in parts:
                    unfilled: NDArray[np.uint8] = self._data[place]
                    for packed in map(pack, part.slabs()):
                        unfilled[: len(packed)] = packed
                        unfilled = unfilled[len(packed) :]
                        progress.update(len(packed))
                    assert len(unfilled) == 0, f"the loader gave too few rows of {name}"
