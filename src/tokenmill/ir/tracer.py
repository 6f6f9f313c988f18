"""Records the operations that a model's code asks for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tokenmill.ir import ops
from tokenmill.ir.ops import Op, RowSet, Value
from tokenmill.ir.plan import Program, StateGroup, WeightSpec


class Tracer:
    def __init__(self) -> None:
        self.weights: dict[str, WeightSpec] = {}
        self.state: list[StateGroup] = []
        self._ops: list[Op] = []

    def program(self, result: Value) -> Program:
        return Program(tuple(self._ops), result)

    def weight(
        self,
        segments: Mapping[str, int],
        columns: int | None = None,
        copies: Sequence[str] = (),
        is_vocabulary: bool = False,
    ) -> str:
        """Declare a weight, and return the name by which operations refer to it."""
        name = "+".join(segments)
        self.weights[name] = WeightSpec(dict(segments), columns, tuple(copies), is_vocabulary)
        return name

    def embed(self, table: str) -> Value:
        width = self.weights[table].columns
        assert width is not None, f"{table} is not a matrix"
        return self._emit("tokens", width, lambda out: ops.Embed(out, table))

    def linear(self, x: Value, weight: str, bias: str | None = None) -> Value:
        width = self.weights[weight].rows
        return self._emit(x.rows, width, lambda out: ops.Linear(out, x, weight, bias))

    def add(self, a: Value, b: Value) -> Value:
        assert (a.rows, a.width) == (b.rows, b.width), f"cannot add {a} and {b}"
        return self._emit(a.rows, a.width, lambda out: ops.Add(out, a, b))

    def swiglu(self, x: Value) -> Value:
        return self._emit(x.rows, x.width // 2, lambda out: ops.SwiGlu(out, x))

    def rms_norm(self, x: Value, weight: str, epsilon: float) -> Value:
        return self._emit(x.rows, x.width, lambda out: ops.RmsNorm(out, x, weight, epsilon))

    def rotation(self, frequencies: Sequence[float], scale: float = 1.0) -> Value:
        width = 2 * len(frequencies)
        return self._emit("tokens", width, lambda out: ops.Rotation(out, tuple(frequencies), scale))

    def rope(self, x: Value, rotation: Value) -> Value:
        return self._emit("tokens", x.width, lambda out: ops.Rope(out, x, rotation))

    def attention(self, queries: Value, keys: Value, values: Value, head_size: int) -> Value:
        group, layer = self._add_cache_layer(keys.width // head_size, head_size)
        scale = head_size**-0.5
        return self._emit(
            "tokens",
            queries.width,
            lambda out: ops.Attention(out, queries, keys, values, head_size, scale, group, layer),
        )

    def output_rows(self, x: Value) -> Value:
        return self._emit("outputs", x.width, lambda out: ops.OutputRows(out, x))

    def _emit(self, rows: RowSet, width: int, make: Callable[[Value], Op]) -> Value:
        out = Value(len(self._ops), rows, width)
        self._ops.append(make(out))
        return out

    def _add_cache_layer(self, kv_heads: int, head_size: int) -> tuple[int, int]:
        for index, group in enumerate(self.state):
            if (group.kv_heads, group.head_size) == (kv_heads, head_size):
                self.state[index] = replace(group, layers=group.layers + 1)
                return index, group.layers
        self.state.append(StateGroup(1, kv_heads, head_size))
        return len(self.state) - 1, 0
