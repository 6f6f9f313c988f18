"""Collects a program's dispatches in stages, and then gives its values buffers."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tokenmill.backends.op_table import OpTable
from tokenmill.backends.wgpu.batch_words import WORDS
from tokenmill.backends.wgpu.lowered import (
    Dispatch,
    GroupPages,
    LoweredProgram,
    Output,
    Shader,
)
from tokenmill.backends.wgpu.shaders import Binding, assemble
from tokenmill.backends.wgpu.storage import Array, Storage
from tokenmill.ir.ops import DType, Program, RowSet, Slot, Value
from tokenmill.ir.ops.input import inputs_of
from tokenmill.ir.state import PAGE_TOKENS, pages_for

THREADS = 64
"""Of every workgroup."""
WORK_A_READ = 4
"""Reading a number from memory takes as long as several multiplications."""
ALL_PLACES = 2**30
"""More than any sequence has."""
_MOST_SLICE_ROWS = 256
_LARGEST_SLICE_BUFFER = 64 << 20

OPERATIONS: OpTable[Callable[["Builder", Any], None]] = OpTable(__package__)


class Scratch(NamedTuple):
    """Pages for the keys and values of a layer that keeps no cache."""

    number: int


Operand = Value | Array | Scratch | None
Numbers = Mapping[str, int | float]


@dataclass(frozen=True)
class Launch:
    """A kernel with its operands. `Dispatch` explains the fields that it shares with this."""

    sources: Sequence[str]
    reads: Mapping[str, Operand]
    writes: Mapping[str, Operand]
    rows: RowSet
    groups: tuple[int, int]
    work: float
    constants: Mapping[str, int | bool] = field(default_factory=dict)
    numbers: Numbers = field(default_factory=dict)
    """The fields of `own`. Unlike a constant, another value needs no other shader."""
    formula: str | None = None
    rows_per_group: int = 1
    needs: str | None = None
    most_places: int = 0

    def values(self) -> list[Value]:
        operands = (*self.reads.values(), *self.writes.values())
        return [operand for operand in operands if isinstance(operand, Value)]


class _Place(NamedTuple):
    buffer: int
    stride: int
    is_whole: bool


def groups_for(count: int, each: int = THREADS) -> int:
    return -(-count // each)


class Builder:
    def __init__(
        self,
        program: Program,
        storage: Storage,
        state: Sequence[GroupPages],
        most_rows: Mapping[RowSet, int],
        context_window: int,
    ) -> None:
        self.program, self.storage, self.most_rows = program, storage, most_rows
        self.context_window = context_window
        self._state = state
        self._stages: list[list[Launch]] = [[]]
        self._shapes = {out.source: out.shape for op in program.ops for out in op.outputs()}
        self._next_source = program.next_source
        self._scratch_row_bytes: list[int] = []
        self.features: Array | None = None

    def add(self, launch: Launch) -> None:
        self._stages[-1].append(launch)

    def by_value(
        self,
        out: Value,
        reads: Mapping[str, Operand],
        formula: str | None = None,
        sources: Sequence[str] = (),
        constants: Mapping[str, int | bool] | None = None,
        numbers: Numbers | None = None,
        terms: int = 1,
        most_places: int = 0,
    ) -> Value:
        """Each value of `out` is the `formula` of `row` and `column`, or a source's `result`."""
        launch = Launch(
            sources=["functions", *sources, "by_value"],
            reads=reads,
            writes={"out": out},
            rows=out.rows,
            groups=(groups_for(out.width), 1),
            work=WORK_A_READ * out.width * terms,
            constants=constants or {},
            numbers={"width": out.width, **(numbers or {})},
            formula=formula,
            most_places=most_places,
        )
        self.add(launch)
        return out

    def end_stage(self) -> None:
        """What follows may read any row of what came before."""
        self._stages.append([])

    def temporary(self, rows: RowSet, width: int, dtype: DType = "f32") -> Value:
        value = Value(self._next_source, rows, width, dtype=dtype)
        self._shapes[value.source] = value.shape
        self._next_source += 1
        return value

    def pages(self, slot: Slot, type: str) -> Array:
        """A layer's state, with a row for each page."""
        layer = self._state[slot.group].layers[slot.layer]
        return Array(layer.buffer, type, layer.page_bytes // 4)

    def scratch(self, page_bytes: int) -> Scratch:
        """Layers take turns on two, since one stores while later slices still read the last."""
        self._scratch_row_bytes.append(page_bytes // PAGE_TOKENS)
        return Scratch(len(self._scratch_row_bytes) % 2)

    def finish(self, shaders: dict[Shader, int]) -> LoweredProgram:
        """`shaders` numbers those of all programs."""
        whole = self._whole_sources()
        slice_rows = min(_MOST_SLICE_ROWS, self.most_rows["tokens"])
        for source, (rows, width, _) in self._shapes.items():
            fitting = max(1, _LARGEST_SLICE_BUFFER // (4 * width))
            if source not in whole and fitting < self.most_rows[rows]:
                slice_rows = min(slice_rows, fitting)
        places = self._assign_buffers(whole, slice_rows)
        carried = {place.buffer: 4 * place.stride for place in places.values() if place.is_whole}
        scratch = []
        if row_bytes := max(self._scratch_row_bytes, default=0):
            size = row_bytes * PAGE_TOKENS * pages_for(self.most_rows["tokens"])
            scratch = [Array(self.storage.zeros(size), "u32", 0) for _ in range(2)]
            carried |= {array.buffer: row_bytes for array in scratch}
        if self.features is not None:
            carried[self.features.buffer] = 4 * self.features.width
        outputs = {}
        for name, value in self.program.outputs.items():
            buffer, stride, is_whole = places[value.source]
            outputs[name] = Output(buffer, value.rows, value.start, value.width, stride, is_whole)
        return LoweredProgram(
            stages=[
                [_dispatch_of(launch, places, scratch, shaders) for launch in stage]
                for stage in self._stages
            ],
            most_rows={str(rows): count for rows, count in self.most_rows.items()},
            slice_rows=slice_rows,
            inputs={name: places[v.source].buffer for name, v in inputs_of(self.program).items()},
            features=None if self.features is None else self.features.buffer,
            outputs=outputs,
            carried=list(carried.items()),
        )

    def _whole_sources(self) -> set[int]:
        """The values that need a row for each of the batch's, since they outlive a slice."""
        stages_of: defaultdict[int, set[int]] = defaultdict(set)
        for index, stage in enumerate(self._stages):
            for value in (value for launch in stage for value in launch.values()):
                stages_of[value.source].add(index)
        for value in self.program.outputs.values():
            stages_of[value.source].add(len(self._stages) - 1)
        inputs = {value.source for value in inputs_of(self.program).values()}
        return inputs | {source for source, stages in stages_of.items() if len(stages) > 1}

    def _assign_buffers(self, whole: set[int], slice_rows: int) -> dict[int, _Place]:
        """A buffer is reused within a stage too: a row never needs an earlier row of a value."""

        def kind_of(source: int) -> tuple[RowSet, int, bool]:
            rows, width, _ = self._shapes[source]
            return rows, width, source in whole

        def new_place(source: int) -> _Place:
            rows, width, is_whole = kind_of(source)
            count = self.most_rows[rows] if is_whole else min(self.most_rows[rows], slice_rows)
            return _Place(self.storage.zeros(4 * count * width), width, is_whole)

        kept = (*inputs_of(self.program).values(), *self.program.outputs.values())
        places = {source: new_place(source) for source in sorted({v.source for v in kept})}
        launches = [launch for stage in self._stages for launch in stage]
        last_use = {
            value.source: launch
            for launch in launches
            for value in launch.values()
            if value.source not in places
        }
        spare: defaultdict[object, list[_Place]] = defaultdict(list)
        for launch in launches:
            sources = sorted({value.source for value in launch.values()})
            for source in (source for source in sources if source not in places):
                free = spare[kind_of(source)]
                places[source] = free.pop() if free else new_place(source)
            for source in (source for source in sources if last_use.get(source) is launch):
                spare[kind_of(source)].append(places[source])
        return places


def _dispatch_of(
    launch: Launch,
    places: Mapping[int, _Place],
    scratch: Sequence[Array],
    shaders: dict[Shader, int],
) -> Dispatch:
    numbers = {"row_set": WORDS[launch.rows], **launch.numbers}
    bindings, buffers = [], []
    for name, given in (*launch.reads.items(), *launch.writes.items()):
        operand = scratch[given.number] if isinstance(given, Scratch) else given
        if operand is None:
            bindings.append(Binding(name, None, False))
            continue
        if isinstance(operand, Value):
            buffer, stride, is_whole = places[operand.source]
            type: str = operand.dtype
            start, base = operand.start, WORDS["zero" if is_whole else operand.rows]
        else:
            (buffer, type, stride), start, base = operand, 0, WORDS["zero"]
        numbers |= {f"{name}_base": base, f"{name}_stride": stride, f"{name}_start": start}
        bindings.append(Binding(name, type, name in launch.writes))
        buffers.append(buffer)
    fields = tuple((name, "f32" if isinstance(n, float) else "u32") for name, n in numbers.items())
    constants = tuple(launch.constants.items())
    shader = assemble(tuple(launch.sources), launch.formula, constants, fields, tuple(bindings))
    return Dispatch(
        shader=shaders.setdefault(shader, len(shaders)),
        buffers=tuple(buffers),
        numbers=tuple(map(_as_word, numbers.values())),
        rows=launch.rows,
        groups=launch.groups,
        rows_per_group=launch.rows_per_group,
        needs=launch.needs,
        work=launch.work,
        most_places=launch.most_places,
    )


def _as_word(number: int | float) -> int:
    if isinstance(number, float):
        return int(np.float32(number).view(np.uint32))
    return int(number) & 0xFFFFFFFF
