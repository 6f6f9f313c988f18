"""A model's weights, packed into blocks of memory."""

import errno
import hashlib
import logging
from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenmill.backends.cpu import huge_pages, packed_cache
from tokenmill.backends.cpu.memory import CACHE_LINE, allocate, round_up
from tokenmill.backends.cpu.packing import packed_size
from tokenmill.backends.cpu.parallel_packing import Job, jobs_of, run_in_order
from tokenmill.contracts.backend import WeightPart, WeightSource
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.weights import WeightSpecs, unstacked
from tokenmill.native import _native
from tokenmill.quant.bits import Bytes
from tokenmill.system.huge_pages import collapse_into_huge_pages
from tokenmill.system.progress import progress_bar, readable_size

logger = logging.getLogger(__name__)

# Each packing thread may hold this much, which a paged model takes from the room of its experts.
_BYTES_A_PACKING_THREAD = 32 << 20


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
        self.ranges: dict[str, range] = {}
        """The indices of each weight's ranges."""
        for name, spec in specs.items():
            count = 1 if spec.columns is None else spec.members or 1
            self.ranges[name] = range(len(self.range_ends), len(self.range_ends) + count)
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

    def size_of(self, name: str) -> int:
        own = self.ranges[name]
        return self.range_ends[own[-1]] - (self.range_ends[own[0] - 1] if own[0] else 0)

    @property
    def is_cheap_to_pack(self) -> bool:
        """Whether native code packs nearly all of it, at about the cost of reading it."""
        placed = (own for matrix in self.matrices.values() for own in matrix)
        decoded = sum(own.place.stop - own.place.start for own in placed if not own.part.encoded)
        return decoded <= self.size // 50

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


def expert_stacks(plan: ModelPlan) -> list[tuple[str, str]]:
    """The two stacks of each mixture of experts."""
    ops = (op for program in plan.programs.values() for op in program.ops)
    return list(dict.fromkeys((op.gate_up, op.down) for op in ops if isinstance(op, MoE)))


def layouts_of(plan: ModelPlan, source: WeightSource) -> list[WeightLayout]:
    """Adapters have a second block that is not cached, so that any set of them shares one entry."""
    adapters = {name: spec for name, spec in plan.weights.items() if spec.role == "adapter"}
    own = {name: spec for name, spec in plan.weights.items() if name not in adapters}
    return [WeightLayout(own, source), WeightLayout(adapters, source)]


class PackedWeights:
    """The model's block is mapped from the packed cache, or is a copy where that reads faster."""

    def __init__(
        self,
        plan: ModelPlan,
        source: WeightSource,
        nodes: Sequence[int] = (),
        threads: int = 1,
        resident_experts: int | None = None,
    ) -> None:
        """With `resident_experts`, only so many bytes of the experts are kept in memory."""
        self.layouts = layouts_of(plan, source)
        self.entry: Path | None = None
        """The file in the packed cache, if there is one."""
        self.watcher: _native.MappedFile | None = None
        self.pager: _native.ExpertPager | None = None
        own, adapters = (_Packer(layout, source, threads) for layout in self.layouts)
        if resident_experts is not None:
            block = self._page(own, plan, resident_experts)
        elif huge_pages.should_copy(own.layout.size, nodes, packed_cache.folder()):
            block = self._copy(own, nodes)
        else:
            block = self._map(own, nodes)
        self.blocks = [block, adapters.in_memory(nodes)]

    def _copy(self, packer: "_Packer", nodes: Sequence[int]) -> Bytes:
        if packer.layout.is_cheap_to_pack or (path := packer.entry_path()) is None:
            return packer.in_memory(nodes)
        block, ends = allocate(packer.layout.size, nodes), packer.layout.range_ends
        with packed_cache.using(path, packer.source.description):
            if not packed_cache.read(path, block, ends):
                packer.fill(block)
                try:
                    packed_cache.write(path, np.split(block, ends[:-1]), ends)
                except OSError as error:
                    _warn_of_no_entry(error)
                    return block
        self.entry = path
        return block

    def _map(self, packer: "_Packer", nodes: Sequence[int]) -> Bytes:
        if (path := packer.entry_path()) is None:
            return packer.in_memory(nodes)
        try:
            mapped = packer.mapped(path)
        except OSError as error:
            _warn_of_no_entry(error)
            return packer.in_memory(nodes)
        self.entry, self.watcher = path, mapped.watcher
        return mapped.block

    def _page(self, packer: "_Packer", plan: ModelPlan, resident: int) -> Bytes:
        layout, path = packer.layout, packer.entry_path()
        if path is None:
            raise ModelLoadError(
                "The model does not fit in memory, and its experts cannot be paged from the disk "
                "because these weights are not kept in the packed cache."
            )
        stacks = {name for pair in expert_stacks(plan) for name in pair}
        experts = sorted(index for name in stacks for index in layout.ranges[name])
        threads = max(1, min(packer.threads, resident // _BYTES_A_PACKING_THREAD))
        try:
            mapped = packer._replace(threads=threads).mapped(path, set(experts))
        except OSError as error:
            raise ModelLoadError(
                "The model and its KV cache are larger than the memory, and its "
                f"{readable_size(layout.size)} of packed weights cannot be kept in {path.parent} "
                f"({error.strerror}). TOKENMILL_HOME moves the cache, and with a lower "
                "--max-single-sequence-length the model may fit."
            ) from None
        self.entry, self.watcher = path, mapped.watcher
        self.pager = mapped.pager(experts, resident)
        return mapped.block


def fill_cache(plan: ModelPlan, source: WeightSource, threads: int) -> Path:
    """Packs the model into the cache, and checks it there, without holding it in memory."""
    packer = _Packer(layouts_of(plan, source)[0], source, threads)
    path = packer.entry_path()
    assert path is not None, "a checkpoint has a digest"
    try:
        packer.mapped(path)
    except OSError as error:
        raise ModelLoadError(
            f"The packed weights cannot be saved in {path.parent} ({error.strerror}). "
            "TOKENMILL_HOME moves the cache."
        ) from None
    return path


def packed_pieces(layout: WeightLayout, source: WeightSource, threads: int) -> Iterator[Bytes]:
    """All the bytes of a layout's block, in order."""
    return _Packer(layout, source, threads).pieces()


def _warn_of_no_entry(error: OSError) -> None:
    logger.warning(
        "The packed weights cannot be saved in %s (%s), so they are not shared, and the next start "
        "will pack them again. TOKENMILL_HOME moves the cache.",
        packed_cache.folder(),
        error.strerror,
    )


class _Packer(NamedTuple):
    layout: WeightLayout
    source: WeightSource
    threads: int

    def entry_path(self) -> Path | None:
        digest = self.source.digest()
        return None if digest is None else packed_cache.entry_path(self.layout.cache_key(digest))

    def mapped(self, path: Path, paged: Collection[int] = ()) -> packed_cache.MappedEntry:
        """Writes the entry unless it is sound. The `paged` ranges are neither read nor checked."""
        ends, is_paged = self.layout.range_ends, bool(paged)
        checked = [index for index in range(len(ends)) if index not in paged]

        def open_if_sound() -> packed_cache.MappedEntry | None:
            mapped = packed_cache.open_mapped(path, ends, is_paged)
            if mapped is None or mapped.are_sound(checked, self.threads):
                return mapped
            packed_cache.warn_of_damage(path)
            return None

        with packed_cache.using(path, self.source.description):
            if (mapped := open_if_sound()) is None:
                packed_cache.write(path, self.pieces(), ends, is_paged)
                mapped = open_if_sound()
            elif not is_paged:
                collapse_into_huge_pages(mapped.mapping)
        if mapped is None:
            raise OSError(errno.EIO, "what was written cannot be read back")
        return mapped

    def in_memory(self, nodes: Sequence[int]) -> Bytes:
        block = allocate(self.layout.size, nodes)
        self.fill(block)
        return block

    def fill(self, block: Bytes) -> None:
        for piece in self.pieces():
            block[: len(piece)] = piece
            block = block[len(piece) :]
        assert len(block) == 0, "the loader gave too few rows"

    def pieces(self) -> Iterator[Bytes]:
        """All of the block, in order."""
        size = self.layout.size
        with progress_bar("Packing weights", size, "B", shown=size > 0) as progress:
            for piece in run_in_order(self._jobs(), self.threads):
                progress.update(len(piece))
                yield piece

    def _jobs(self) -> Iterator[Job]:
        for name in self.layout.specs:
            if name in self.layout.vectors:
                yield partial(self._vector, name)
                continue
            for matrix in self.layout.stacks.get(name, [name]):
                for part, columns, _ in self.layout.matrices[matrix]:
                    yield from jobs_of(part, columns)

    def _vector(self, name: str) -> Bytes:
        padded, place = np.zeros(self.layout.size_of(name), np.uint8), self.layout.vectors[name]
        members = list(map(self.source.vector, unstacked({name: self.layout.specs[name]})))
        np.concatenate(members, out=padded[: place.stop - place.start].view(np.float32))
        return padded
