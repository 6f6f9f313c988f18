"""Turns a traced program into kernels over preallocated buffers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from tokenmill.backends.op_table import OpTable
from tokenmill.backends.wgpu.gpu import Buffer, Dispatch, Gpu, Kernel
from tokenmill.backends.wgpu.weights import Piece
from tokenmill.ir.ops import Activation, Op, Program, RowSet, Value
from tokenmill.ir.ops.activate import Activate
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.ops.combine import Combine
from tokenmill.ir.ops.constant import Constant
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.ops.gate import Gate
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.ops.output_rows import OutputRows
from tokenmill.ir.ops.position_scale import PositionScale
from tokenmill.ir.ops.rope import Rope
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.passes import assign_buffers
from tokenmill.ir.state import PAGE_TOKENS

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
    """The size of one slice of a batch."""

    rows: Mapping[RowSet, int]
    context: int
    has_features: bool


Step = Callable[[Size], Dispatch | None]


OPERATIONS: OpTable[Callable[["Lowered", Any], Iterator[Step]]] = OpTable()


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
        self.inputs: dict[Input, Buffer] = {}
        """The buffers that the executor fills before a run, as it does those below."""
        self.from_positions: list[tuple[Rotation | PositionScale, Buffer]] = []
        self._steps = [step for op in program.ops for step in OPERATIONS.handler(op)(self, op)]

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

    @OPERATIONS.runs(Input)
    def _input(self, op: Input) -> Iterator[Step]:
        self.inputs[op] = self.place_of(op.out)[0]
        yield from ()

    @OPERATIONS.runs(Rotation)
    @OPERATIONS.runs(PositionScale)
    def _from_positions(self, op: Rotation | PositionScale) -> Iterator[Step]:
        # A GPU's sines are poor for large angles, so these come from the host.
        buffer = self._resources.gpu.buffer(4 * MOST_ROWS * op.out.width)
        self.from_positions.append((op, buffer))
        yield self._elementwise(op, "ACTIVATE", buffer)

    @OPERATIONS.runs(Constant)
    def _constant(self, op: Constant) -> Iterator[Step]:
        yield self._elementwise(op, "CONSTANT", self._resources.vectors[op.weight])

    @OPERATIONS.runs(Activate)
    def _activate(self, op: Activate) -> Iterator[Step]:
        yield self._elementwise(op, "ACTIVATE", op.x, before=op.before, after=op.after)

    @OPERATIONS.runs(Gate)
    def _gate(self, op: Gate) -> Iterator[Step]:
        yield self._elementwise(op, "GATE", op.x)

    @OPERATIONS.runs(Combine)
    def _combine(self, op: Combine) -> Iterator[Step]:
        yield self._elementwise(op, op.how.upper(), op.a, op.b)

    @OPERATIONS.runs(Rope)
    def _rope(self, op: Rope) -> Iterator[Step]:
        sizes = {"head_size": op.head_size, "neighbours": int(op.pairs_neighbours)}
        yield self._elementwise(op, "ROPE", op.x, op.rotation, **sizes)

    @OPERATIONS.runs(OutputRows)
    def _output_rows(self, op: OutputRows) -> Iterator[Step]:
        yield self._elementwise(op, "PICK", op.x)

    def _elementwise(
        self, op: Op, formula: str, a: Value | Buffer, b: Value | None = None, **given: float
    ) -> Step:
        functions = {name.upper(): n for n, name in enumerate(get_args(Activation))}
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

    @OPERATIONS.runs(Embed)
    def _embed(self, op: Embed) -> Iterator[Step]:
        for piece in () if op.table is None else self._resources.matrices[op.table]:
            numbers = piece.numbers() | {"field": FIELDS.index(op.index), "offset": op.offset}
            kernel = self._kernel(
                ["weights", "embed"], {"out": op.out}, piece.constants(), numbers, piece.bindings()
            )
            yield _by_row(kernel, "tokens", _count(op.out.width, 4 * _LANES), op.out.width)
        if op.index == "tokens":
            step = self._elementwise(op, "FEATURES", self._resources.features)
            yield lambda size: step(size) if size.has_features else None

    @OPERATIONS.runs(Linear)
    def _linear(self, op: Linear) -> Iterator[Step]:
        return (self._product(op, piece) for piece in self._resources.matrices[op.weight])

    def _product(self, op: Linear, piece: Piece) -> Step:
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

    @OPERATIONS.runs(Norm)
    def _norm(self, op: Norm) -> Iterator[Step]:
        resources, buffers = self._resources, {}
        numbers: dict[str, int | float] = {"group": op.group, "epsilon": float(op.epsilon)}
        for role, name in (("weight", op.weight), ("bias", op.bias)):
            buffers[role] = ("f32", resources.features if name is None else resources.vectors[name])
            numbers[f"{role}_size"] = 0 if name is None else resources.vector_sizes[name]
        values = {"x": op.x, "out": op.out}
        kernel = self._kernel(["reduce", "norm"], values, {"CENTERS": op.centers}, numbers, buffers)
        yield _by_row(kernel, op.out.rows, op.x.width // op.group, op.x.width)

    @OPERATIONS.runs(
        Attention, "window", "sinks", "softcap", "slopes", "shared_cache", "output_rows"
    )
    def _attention(self, op: Attention) -> Iterator[Step]:
        assert op.slot and op.queries
        resources, style = self._resources, op.style
        cache = ("u32", resources.caches[op.slot.group][op.slot.layer])
        table = {"table": ("i32", resources.tables[op.slot.group])}
        heads = op.out.width // style.head_size
        sizes = {"HEAD_SIZE": style.head_size, "KV_HEADS": op.kv_heads}
        if op.keys and op.values:
            values = {"keys": op.keys, "values": op.values}
            written = {"extra_pages": ("i32", resources.extra_pages[op.slot.group]), "out": cache}
            store = self._kernel(["pages", "store"], values, sizes, {}, table | written)
            yield _by_row(store, "tokens", _count(op.keys.width // 2, _LANES), op.keys.width)

        numbers = {"heads": heads, "window": style.window or 2**30, "sinks": style.sinks}
        numbers["has_output_rows"] = int(op.out.rows == "outputs")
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

        def step(size: Size) -> Dispatch | None:
            rows, seen = size.rows[op.out.rows], min(size.context, style.window or size.context)
            work = 2 * _WORK_A_READ * rows * op.out.width * max(seen, _LANES)
            return Dispatch(kernel, (heads, rows), work + _WORK_A_DISPATCH) if rows else None

        yield step


def _by_row(kernel: Kernel, row_set: RowSet, groups: int, width: int) -> Step:
    def step(size: Size) -> Dispatch | None:
        rows = size.rows[row_set]
        work = _WORK_A_DISPATCH + _WORK_A_READ * rows * width
        return Dispatch(kernel, (groups, rows), work) if rows else None

    return step
