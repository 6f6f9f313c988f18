"""Records the operations that a model's code asks for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenmill.ir import ops
from tokenmill.ir.ops import Activation, AttentionStyle, Op, Program, RowSet, Slot, Value
from tokenmill.ir.plan import Role, WeightSpec
from tokenmill.ir.state import HeadMatrices, KeysAndValues, LatestRows, LayerState, StateGroup


class Tracer:
    def __init__(self) -> None:
        self.weights: dict[str, WeightSpec] = {}
        self.state: list[StateGroup] = []
        self._ops: list[Op] = []

    def program(self, result: Value, taps: tuple[Value, ...] = ()) -> Program:
        """Ends the current program. The next one shares its weights and its state."""
        traced, self._ops = self._ops, []
        return Program(tuple(traced), result, taps)

    def branch(self, width: int, body: Callable[[Value], Value]) -> Program:
        outer, self._ops = self._ops, []
        program = self.program(body(self._emit(ops.Input, "tokens", width)))
        self._ops = outer
        return program

    def weight(
        self,
        segments: Mapping[str, int],
        columns: int | None = None,
        role: Role = "layer",
        copies: Sequence[str] = (),
    ) -> str:
        """Declare a weight, and return the name by which operations refer to it."""
        name = "+".join(segments)
        self.weights[name] = WeightSpec(dict(segments), columns, role, tuple(copies))
        return name

    def embed(self, table: str, index: ops.EmbedIndex = "tokens", offset: int = 0) -> Value:
        return self._emit(
            ops.Embed, "tokens", self.weights[table].columns or 0, table, index, offset
        )

    def features(self, width: int) -> Value:
        return self._emit(ops.Embed, "tokens", width, None)

    def constant(self, weight: str, rows: RowSet = "tokens") -> Value:
        return self._emit(ops.Constant, rows, self.weights[weight].rows, weight)

    def linear(self, x: Value, weight: str, bias: str | None = None) -> Value:
        return self._emit(ops.Linear, x.rows, self.weights[weight].rows, x, weight, bias)

    def activate(
        self, x: Value, function: Activation, before: float = 1, after: float = 1
    ) -> Value:
        return self._emit(ops.Activate, x.rows, x.width, x, function, float(before), float(after))

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.activate(x, "identity", factor)

    def gate(self, x: Value, function: Activation = "silu") -> Value:
        return self._emit(ops.Gate, x.rows, x.width // 2, x, function)

    def add(self, a: Value, b: Value) -> Value:
        return self._combine("add", a, b)

    def subtract(self, a: Value, b: Value) -> Value:
        return self._combine("subtract", a, b)

    def multiply(self, a: Value, b: Value) -> Value:
        return self._combine("multiply", a, b)

    def norm(
        self,
        x: Value,
        group: int,
        epsilon: float,
        centers: bool = False,
        weight: str | None = None,
        bias: str | None = None,
    ) -> Value:
        return self._emit(ops.Norm, x.rows, x.width, x, group, epsilon, centers, weight, bias)

    def rotation(self, frequencies: Sequence[float], scale: float = 1.0) -> Value:
        return self._emit(ops.Rotation, "tokens", 2 * len(frequencies), tuple(frequencies), scale)

    def rope(
        self, x: Value, rotation: Value, head_size: int, pairs_neighbours: bool = False
    ) -> Value:
        return self._emit(ops.Rope, "tokens", x.width, x, rotation, head_size, pairs_neighbours)

    def cache_slot(self, kv_heads: int, style: AttentionStyle) -> Slot:
        group = StateGroup("window" if style.window else "full", (), style.window, style.sinks)
        return self._slot(group, KeysAndValues(kv_heads, style.head_size))

    def attention(
        self,
        queries: Value | None,
        keys_and_values: Sequence[Value] | int,
        style: AttentionStyle,
        slot: Slot | None,
    ) -> Value:
        """Where the slot has the keys and values already, give the number of their heads."""
        keys, values = (None, None) if isinstance(keys_and_values, int) else keys_and_values
        heads = keys_and_values if keys is None else keys.width // style.head_size
        width = 1 if queries is None else queries.width
        return self._emit(ops.Attention, "tokens", width, queries, keys, values, heads, style, slot)

    def convolve(self, x: Value, weight: str | None) -> Value:
        taps = 2 if weight is None else self.weights[weight].rows // x.width
        slot = self._slot(StateGroup("recurrent"), LatestRows(taps - 1, x.width))
        return self._emit(ops.Convolve, "tokens", x.width, x, weight, taps, slot)

    def previous_rows(self, x: Value) -> Value:
        return self.convolve(x, None)

    def recurrence(
        self,
        inputs: Sequence[Value],
        sizes: tuple[int, int],
        decay: Value,
        strength: Value | None = None,
        bonus: str | None = None,
    ) -> Value:
        """`inputs` are the queries, keys and values, and `sizes` those of a key and a value."""
        width = inputs[2].width
        slot = self._slot(StateGroup("recurrent"), HeadMatrices(width // sizes[1], *sizes))
        return self._emit(
            ops.Recurrence, "tokens", width, *inputs, decay, strength, bonus, *sizes, slot
        )

    def mixture(
        self, x: Value, experts: Sequence[Program], scores: Value, chosen: int, normalizes: bool
    ) -> Value:
        width = experts[0].result.width
        return self._emit(
            ops.Branches, x.rows, width, x, tuple(experts), None, scores, chosen, normalizes
        )

    def by_adapter(self, x: Value, programs: Sequence[Program]) -> Value:
        return self._emit(ops.Branches, x.rows, programs[0].result.width, x, tuple(programs))

    def output_rows(self, x: Value, span: int = 1) -> Value:
        return self._emit(ops.OutputRows, "outputs", span * x.width, x)

    def mean_rows(self, x: Value) -> Value:
        return self._emit(ops.MeanRows, "outputs", x.width, x)

    def _combine(self, how: ops.Combination, a: Value, b: Value) -> Value:
        assert a.rows == b.rows, f"cannot {how} {a} and {b}"
        assert b.width in (1, a.width), f"cannot {how} {a} and {b}"
        return self._emit(ops.Combine, a.rows, a.width, how, a, b)

    def _emit(self, kind: Callable[..., Op], rows: RowSet, width: int, *fields: Any) -> Value:
        out = Value(len(self._ops), rows, width)
        self._ops.append(kind(out, *fields))
        return out

    def _slot(self, empty_group: StateGroup, layer: LayerState) -> Slot:
        kinds = [replace(group, layers=()) for group in self.state]
        if empty_group not in kinds:
            kinds.append(empty_group)
            self.state.append(empty_group)
        index = kinds.index(empty_group)
        layers = self.state[index].layers
        self.state[index] = replace(empty_group, layers=(*layers, layer))
        return Slot(index, len(layers))
