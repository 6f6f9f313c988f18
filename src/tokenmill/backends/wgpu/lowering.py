"""Turns a traced program into kernels over preallocated buffers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from tokenmill.backends.wgpu.gpu import Buffer, Dispatch, Gpu, Kernel
from tokenmill.backends.wgpu.weights import Piece
from tokenmill.contracts.batch import PAGE_TOKENS
from tokenmill.ir import ops
from tokenmill.ir.ops import Op, Program, RowSet, Value
from tokenmill.ir.passes import assign_buffers

MOST_ROWS = 64
"""Longer batches run in slices."""
FIELDS = (
    "tokens",
    "positions",
    "token_types",
    "out_rows",
    "sequences",
    "places",
    "sources",
    "extras",
)
"""The arrays of `MOST_ROWS` numbers in the batch's buffer; see batch.wgsl."""
SUPPORTED = (
    *(ops.Embed, ops.Constant, ops.Linear, ops.Activate, ops.Gate, ops.Combine, ops.Norm),
    *(ops.Rotation, ops.Rope, ops.Attention, ops.OutputRows),
)

_LANES = 64
_TILE_OUTPUTS = 16
_TILE_ROWS = 8
# Reading a weight takes as long as multiplying it several times, and a dispatch as long as many.
_WORK_A_READ = 4
_WORK_A_DISPATCH = 20_000
_FORMULAS = (
    "CONSTANT",
    "ACTIVATE",
    "GATE",
    "ADD",
    "SUBTRACT",
    "MULTIPLY",
    "ROPE",
    "PICK",
    "FEATURES",
)


@dataclass(frozen=True)
class Size:
    """Of one slice of a batch."""

    rows: Mapping[RowSet, int]
    context: int
    has_features: bool


Step = Callable[[Size], Dispatch | None]


@dataclass(frozen=True)
class Resources:
    gpu: Gpu
    vectors: Mapping[str, Buffer]
    vector_sizes: Mapping[str, int]
    matrices: Mapping[str, Sequence[Piece]]
    caches: Sequence[Sequence[Buffer]]
    batch: Buffer
    tables: Sequence[Buffer]
    extra_pages: Sequence[Buffer]
    features: Buffer


def _count(total: int, each: int) -> int:
    return -(-total // each)


class Lowered:
    def __init__(self, resources: Resources, program: Program) -> None:
        self._resources = resources
        self._assigned = assign_buffers(program)
        self._buffers = {
            buffer: resources.gpu.buffer(4 * MOST_ROWS * buffer.width)
            for buffer in set(self._assigned.values())
        }
        self.rotations: list[tuple[ops.Rotation, Buffer]] = []
        self._steps = [step for op in program.ops for step in self._lower(op)]

    def dispatches(self, size: Size) -> list[Dispatch]:
        return [own for step in self._steps if (own := step(size)) is not None]

    def place_of(self, value: Value) -> tuple[Buffer, int]:
        """Its buffer, and the width of that."""
        assigned = self._assigned[value.source]
        return self._buffers[assigned], assigned.width

    def _kernel(
        self,
        sources: Sequence[str],
        values: Mapping[str, Value],
        constants: Mapping[str, int | bool],
        numbers: Mapping[str, int | float],
        buffers: Mapping[str, tuple[str, Buffer]],
    ) -> Kernel:
        """Each value is a buffer of its name, with the numbers NAME_start and NAME_stride."""
        numbers, buffers = dict(numbers), {"batch": ("i32", self._resources.batch), **buffers}
        for name, value in values.items():
            buffer, stride = self.place_of(value)
            buffers[name] = ("f32", buffer)
            numbers |= {f"{name}_start": value.start, f"{name}_stride": stride}
        shared = {"MOST_ROWS": MOST_ROWS, "PAGE": PAGE_TOKENS}
        shared |= {name.upper(): index for index, name in enumerate(FIELDS)}
        return self._resources.gpu.kernel(sources, shared | dict(constants), numbers, buffers)

    def _lower(self, op: Op) -> Iterator[Step]:
        match op:
            case ops.Embed():
                yield from self._embed(op)
            case ops.Linear():
                yield from (
                    self._linear(op, piece) for piece in self._resources.matrices[op.weight]
                )
            case ops.Norm():
                yield self._norm(op)
            case ops.Attention():
                yield from self._attention(op)
            case ops.Rotation():
                # A GPU's sines are poor for large angles, so these come from the host.
                buffer = self._resources.gpu.buffer(4 * MOST_ROWS * op.out.width)
                self.rotations.append((op, buffer))
                yield self._elementwise(op, "ACTIVATE", buffer)
            case ops.Constant():
                yield self._elementwise(op, "CONSTANT", self._resources.vectors[op.weight])
            case ops.Activate():
                yield self._elementwise(op, "ACTIVATE", op.x, before=op.before, after=op.after)
            case ops.Gate():
                yield self._elementwise(op, "GATE", op.x)
            case ops.Combine():
                yield self._elementwise(op, op.how.upper(), op.a, op.b)
            case ops.Rope():
                sizes = {"head_size": op.head_size, "neighbours": int(op.pairs_neighbours)}
                yield self._elementwise(op, "ROPE", op.x, op.rotation, **sizes)
            case ops.OutputRows():
                yield self._elementwise(op, "PICK", op.x)

    def _elementwise(
        self, op: Op, formula: str, a: Value | Buffer, b: Value | None = None, **given: float
    ) -> Step:
        functions = {name.upper(): n for n, name in enumerate(get_args(ops.Activation))}
        formulas = {name: number for number, name in enumerate(_FORMULAS)}
        function = functions[getattr(op, "function", "identity").upper()]
        constants = functions | formulas | {"FORMULA": formulas[formula], "FUNCTION": function}
        numbers = {"before": 1.0, "after": 1.0, "head_size": 1, "neighbours": 0, **given}
        numbers |= {"width": op.out.width, "b_width": 0 if b is None else b.width}
        values, buffers = {"out": op.out}, {}
        for name, operand in (("a", a), ("b", b or a)):
            if isinstance(operand, Value):
                values[name] = operand
            else:
                buffers[name] = ("f32", operand)
                numbers |= {f"{name}_start": 0, f"{name}_stride": op.out.width}
        kernel = self._kernel(["elementwise"], values, constants, numbers, buffers)
        return _by_row(kernel, op.out.rows, _count(op.out.width, _LANES), op.out.width)

    def _embed(self, op: ops.Embed) -> Iterator[Step]:
        for piece in () if op.table is None else self._resources.matrices[op.table]:
            numbers = piece.numbers() | {"field": FIELDS.index(op.index), "offset": op.offset}
            kernel = self._kernel(
                ["weights", "embed"], {"out": op.out}, piece.constants(), numbers, piece.bindings()
            )
            yield _by_row(kernel, "tokens", _count(op.out.width, 4 * _LANES), op.out.width)
        if op.index == "tokens":
            step = self._elementwise(op, "FEATURES", self._resources.features)
            yield lambda size: step(size) if size.has_features else None

    def _linear(self, op: ops.Linear, piece: Piece) -> Step:
        bias = piece.buffers["codes"] if op.bias is None else self._resources.vectors[op.bias]
        kernels = {
            rows: self._kernel(
                ["weights", "linear"],
                {"x": op.x, "out": op.out},
                piece.constants() | {"TILE_ROWS": rows, "HAS_BIAS": op.bias is not None},
                piece.numbers(),
                piece.bindings() | {"bias": ("f32", bias)},
            )
            for rows in (1, _TILE_ROWS)
        }

        def step(size: Size) -> Dispatch | None:
            if not (rows := size.rows[op.out.rows]):
                return None
            tile = 1 if rows == 1 else _TILE_ROWS
            groups = _count(piece.rows, _TILE_OUTPUTS), _count(rows, tile)
            work = piece.rows * piece.layout.padded * groups[1] * (tile + _WORK_A_READ)
            return Dispatch(kernels[tile], groups, work + _WORK_A_DISPATCH)

        return step

    def _norm(self, op: ops.Norm) -> Step:
        resources, buffers = self._resources, {}
        numbers: dict[str, int | float] = {"group": op.group, "epsilon": float(op.epsilon)}
        for role, name in (("weight", op.weight), ("bias", op.bias)):
            buffers[role] = ("f32", resources.features if name is None else resources.vectors[name])
            numbers[f"{role}_size"] = 0 if name is None else resources.vector_sizes[name]
        values = {"x": op.x, "out": op.out}
        kernel = self._kernel(["reduce", "norm"], values, {"CENTERS": op.centers}, numbers, buffers)
        return _by_row(kernel, op.out.rows, op.x.width // op.group, op.x.width)

    def _attention(self, op: ops.Attention) -> Iterator[Step]:
        assert op.slot and op.queries and op.keys and op.values
        resources, style = self._resources, op.style
        cache = ("u32", resources.caches[op.slot.group][op.slot.layer])
        table = {"table": ("i32", resources.tables[op.slot.group])}
        heads = op.out.width // style.head_size
        sizes = {"HEAD_SIZE": style.head_size, "KV_HEADS": op.kv_heads}
        values = {"keys": op.keys, "values": op.values}
        written = {"extra_pages": ("i32", resources.extra_pages[op.slot.group]), "out": cache}
        store = self._kernel(["pages", "store"], values, sizes, {}, table | written)
        yield _by_row(store, "tokens", _count(op.keys.width // 2, _LANES), op.keys.width)

        numbers = {"heads": heads, "window": style.window or 2**30, "sinks": style.sinks}
        scales = {"scale": float(style.scale), "softcap": float(style.softcap or 0)}
        slopes = resources.gpu.upload(np.array(style.slopes or [0] * heads, np.float32))
        buffers = table | {"cache": cache, "slopes": ("f32", slopes)}
        kernel = self._kernel(
            ["pages", "reduce", "attention"],
            {"queries": op.queries, "out": op.out},
            sizes,
            {**numbers, **scales},
            buffers,
        )

        def step(size: Size) -> Dispatch:
            rows, seen = size.rows["tokens"], min(size.context, style.window or size.context)
            work = 2 * _WORK_A_READ * rows * op.out.width * max(seen, _LANES)
            return Dispatch(kernel, (heads, rows), work + _WORK_A_DISPATCH)

        yield step


def _by_row(kernel: Kernel, row_set: RowSet, groups: int, width: int) -> Step:
    def step(size: Size) -> Dispatch | None:
        rows = size.rows[row_set]
        work = _WORK_A_DISPATCH + _WORK_A_READ * rows * width
        return Dispatch(kernel, (groups, rows), work) if rows else None

    return step
