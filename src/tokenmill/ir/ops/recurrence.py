"""Linear attention: the recurrences of RWKV, the gated delta rule and Mamba-2."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tokenmill.ir.ops import ColumnReads, Op, Shape, Value
from tokenmill.ir.splitting import Columns, Heads, WeightSlicer, columns_of, groups_of, whole_units
from tokenmill.ir.state import StateGroup, recurrent
from tokenmill.ir.weights import WeightSpecs

Rule = Literal["rwkv6", "rwkv7", "delta", "mamba2"]


@dataclass(frozen=True)
class Recurrence(Op):
    """Keeps a matrix S of [key_size, value_size] for each head of values, and reads it with q.

    Consecutive heads of values may share a head of queries and keys. The gates that are given
    choose the rule. In RWKV's rules each gate is as wide as the keys:

    - `bonus`, RWKV 5 and 6 (Peng et al., 2024): out = q (S + diag(bonus) k'v), and then
      S = diag(decay) S + k'v.
    - `strength` and `removal` r, RWKV-7 (Peng et al., 2025):
      S = diag(decay) S - diag(strength) r'(r S) + k'v, and out = q S.

    In the others each gate has a column for each head of values:

    - `strength`, the gated delta rule (Yang et al., 2024): S = decay S, then
      S += strength k'(v - k S), and out = q S.
    - `strength` and `bonus`, Mamba-2 (Dao and Gu, 2024): S = decay S + strength k'v, and
      out = q S + bonus v. Its C, B, x, dt and D are q, k, v, `strength` and `bonus`.
    """

    title = "recurrent layers"
    topic = "recurrent"

    queries: Value
    keys: Value
    values: Value
    decay: Value
    key_size: int
    value_size: int
    strength: Value | None = None
    bonus: str | None = None
    removal: Value | None = None

    @property
    def rule(self) -> Rule:
        if self.strength is None:
            return "rwkv6"
        if self.removal is not None:
            return "rwkv7"
        return "delta" if self.bonus is None else "mamba2"

    @property
    def gates_keys(self) -> bool:
        """Whether the gates have a column for each key, and not one for each head."""
        return self.rule in ("rwkv6", "rwkv7")

    @property
    def gates(self) -> list[Value]:
        return [gate for gate in (self.decay, self.strength, self.removal) if gate is not None]

    @property
    def key_heads(self) -> int:
        return self.keys.width // self.key_size

    @property
    def value_heads(self) -> int:
        return self.values.width // self.value_size

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        self.require(self.values.rows == "tokens", "it needs every token")
        self.require(self.queries.width == self.keys.width, "queries and keys differ in width")
        is_whole = not self.keys.width % self.key_size and not self.values.width % self.value_size
        fits = is_whole and self.value_heads % self.key_heads == 0
        self.require(fits, "the heads of keys do not fit the heads of values")
        self.require(self.strength or self.bonus, "give a strength or a bonus")
        self.require(not (self.removal and self.bonus), "give a removal or a bonus, not both")
        width = self.keys.width if self.gates_keys else self.value_heads
        self.require_vector(weights, self.bonus, width)
        for gate in self.gates:
            self.require(gate.width == width, f"its gates must have {width} columns")
        return [self.values.shape]

    def weight_names(self) -> Iterator[str | None]:
        yield self.bonus

    def state(self) -> StateGroup:
        return recurrent(self.value_heads, self.key_size, self.value_size)

    def heads(self) -> Heads:
        return Heads(self.value_size, self.key_heads)

    def columns_read(self, columns: Columns) -> ColumnReads | None:
        heads = whole_units(columns, self.value_size)
        if heads is None or groups_of(heads, self.value_heads // self.key_heads) is None:
            return None
        keys = self._key_columns(columns)
        reads = [(self.queries, keys), (self.keys, keys), (self.values, columns)]
        return reads + [(gate, self._gate_columns(columns)) for gate in self.gates]

    def for_columns(self, columns: Columns, slicer: WeightSlicer) -> Op:
        bonus = self.bonus and slicer.rows(self.bonus, self._gate_columns(columns))
        return replace(self, bonus=bonus)

    def _gate_columns(self, columns: Columns) -> Columns:
        if self.gates_keys:
            return self._key_columns(columns)
        return np.unique(columns // self.value_size)

    def _key_columns(self, columns: Columns) -> Columns:
        """Those of the key heads that these columns of the values use."""
        key_heads = np.unique(columns // (self.values.width // self.key_heads))
        return columns_of(key_heads, self.key_size)
