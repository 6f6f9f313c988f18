"""Records the operations that a model's code asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from tokenmill.ir.ops import Activation, Op, Program, RowSet, Slot, Value
from tokenmill.ir.ops.activate import Activate
from tokenmill.ir.ops.attention import Attention, AttentionStyle
from tokenmill.ir.ops.combine import Combine
from tokenmill.ir.ops.constant import Constant
from tokenmill.ir.ops.embed import Embed, EmbedIndex
from tokenmill.ir.ops.gate import Gate
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.mean_rows import MeanRows
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.ops.output_rows import OutputRows
from tokenmill.ir.ops.rope import Rope
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.state import StateGroup
from tokenmill.ir.weights import Role, WeightSpec

AnyOp = TypeVar("AnyOp", bound=Op)


class Tracer:
    """`emit` takes any operation. The methods after it are shorthand for the commonest ones."""

    def __init__(self) -> None:
        self.weights: dict[str, WeightSpec] = {}
        self.state: list[StateGroup] = []
        self._ops: list[Op] = []

    def program(self, result: Value, taps: Mapping[str, Value] | None = None) -> Program:
        """Ends the current program. The next one shares its weights and its state."""
        traced, self._ops = self._ops, []
        return Program(tuple(traced), {"result": result, **(taps or {})})

    def weight(
        self,
        segments: Mapping[str, int],
        columns: int | None = None,
        role: Role = "layer",
        copies: Sequence[str] = (),
        members: int | None = None,
    ) -> str:
        """Declares a weight, and returns the name by which operations refer to it."""
        spec = WeightSpec(dict(segments), columns, role, tuple(copies), members)
        self.weights[spec.name] = spec
        return spec.name

    def record(self, op: AnyOp) -> AnyOp:
        """Checks an operation and appends it. The copy that is returned has results and a slot."""
        _check_inputs(op)
        first = self._ops[-1].outputs()[-1].source + 1 if self._ops else 0
        out, *further = (
            Value(source, shape.rows, shape.width, dtype=shape.dtype)
            for source, shape in enumerate(op.shapes(self.weights), first)
        )
        recorded = replace(op, out=out, further_outs=tuple(further), slot=self._slot_of(op))
        self._ops.append(recorded)
        return recorded

    def emit(self, op: Op) -> Value:
        """Records an operation, and returns its result."""
        return self.record(op).out

    def embed(self, table: str, index: EmbedIndex = "tokens", offset: int = 0) -> Value:
        return self.emit(Embed(table, self.weights[table].columns or 0, index, offset))

    def features(self, width: int) -> Value:
        return self.emit(Embed(None, width))

    def constant(self, weight: str, rows: RowSet = "tokens") -> Value:
        return self.emit(Constant(weight, rows))

    def linear(self, x: Value, weight: str, bias: str | None = None) -> Value:
        return self.emit(Linear(x, weight, bias))

    def activate(
        self, x: Value, function: Activation, before: float = 1, after: float = 1
    ) -> Value:
        return self.emit(Activate(x, function, float(before), float(after)))

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.activate(x, "identity", factor)

    def gate(self, x: Value, function: Activation = "silu") -> Value:
        return self.emit(Gate(x, function))

    def add(self, a: Value, b: Value) -> Value:
        return self.emit(Combine("add", a, b))

    def subtract(self, a: Value, b: Value) -> Value:
        return self.emit(Combine("subtract", a, b))

    def multiply(self, a: Value, b: Value) -> Value:
        return self.emit(Combine("multiply", a, b))

    def norm(
        self,
        x: Value,
        group: int,
        epsilon: float,
        centers: bool = False,
        weight: str | None = None,
        bias: str | None = None,
    ) -> Value:
        return self.emit(Norm(x, group, epsilon, centers, weight, bias))

    def rotation(self, frequencies: Sequence[float], scale: float = 1.0) -> Value:
        return self.emit(Rotation(tuple(frequencies), scale))

    def rope(
        self, x: Value, rotation: Value, head_size: int, pairs_neighbours: bool = False
    ) -> Value:
        return self.emit(Rope(x, rotation, head_size, pairs_neighbours))

    def cache_slot(self, kv_heads: int, style: AttentionStyle) -> Slot:
        """Room for one layer's keys and values, which several attentions may share."""
        return self._new_slot(style.cache(kv_heads))

    def attention(
        self,
        queries: Value | None,
        keys_and_values: Sequence[Value] | int,
        style: AttentionStyle,
        slot: Slot | None,
    ) -> Value:
        """Where the slot has the keys and values already, give the number of their heads."""
        if isinstance(keys_and_values, int):
            return self.emit(Attention(queries, None, None, keys_and_values, style, slot=slot))
        keys, values = keys_and_values
        heads, is_cached = keys.width // style.head_size, slot is not None
        return self.emit(Attention(queries, keys, values, heads, style, is_cached, slot=slot))

    def output_rows(self, x: Value, span: int = 1) -> Value:
        return self.emit(OutputRows(x, span))

    def mean_rows(self, x: Value) -> Value:
        return self.emit(MeanRows(x))

    def _slot_of(self, op: Op) -> Slot | None:
        """A new slot if it has state, unless it brings one that holds such state."""
        wanted = op.state()
        if op.slot is None:
            return None if wanted is None else self._new_slot(wanted)
        group = self.state[op.slot.group]
        held = replace(group, layers=(group.layers[op.slot.layer],))
        op.require(held == wanted, f"it needs {wanted}, but its slot holds {held}")
        return op.slot

    def _new_slot(self, wanted: StateGroup) -> Slot:
        """Layers whose groups are otherwise equal share one."""
        for index, group in enumerate(self.state):
            if replace(group, layers=wanted.layers) == wanted:
                self.state[index] = replace(group, layers=group.layers + wanted.layers)
                return Slot(index, len(group.layers))
        self.state.append(wanted)
        return Slot(len(self.state) - 1, 0)


def _check_inputs(op: Op) -> None:
    inputs = op.named_inputs()
    op.require(len({value.rows for value in inputs.values()}) <= 1, "its inputs differ in rows")
    for name, value in inputs.items():
        dtype = "i32" if name in op.integer_inputs else "f32"
        op.require(value.dtype == dtype, f"{name} must be {dtype}")
