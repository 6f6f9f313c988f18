"""Elementwise arithmetic on two values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from tokenmill.ir.ops import ColumnReads, Op, Shape, Value
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.splitting import Columns, whole_units
from tokenmill.ir.weights import WeightSpecs

Combination = Literal["add", "subtract", "multiply"]


@dataclass(frozen=True)
class Combine(Op):
    """a + b, a - b or a * b. `b` has a's width, or one column, or one for each of a's heads."""

    how: Combination
    a: Value
    b: Value

    @property
    def span(self) -> int:
        """How many adjacent columns of `a` meet each column of `b`."""
        return self.a.width // self.b.width

    def options(self) -> Mapping[str, bool]:
        return {"by_head": 1 < self.b.width < self.a.width}

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        fault = f"cannot {self.how} {self.a.width} and {self.b.width} columns"
        self.require(self.a.width % self.b.width == 0, fault)
        return [self.a.shape]

    def fused_with(self, previous: Op) -> Op | None:
        if not isinstance(previous, Linear) or previous.residual is not None:
            return None
        is_sum = self.how == "add" and self.a.width == self.b.width
        if not is_sum or previous.out not in (self.a, self.b):
            return None
        residual = self.a if self.b == previous.out else self.b
        return replace(previous, out=self.out, residual=residual)

    def may_end_stage(self) -> bool:
        """A residual addition ends a layer's attention or its MLP."""
        return self.how == "add" and self.out.rows == "tokens"

    def columns_read(self, columns: Columns) -> ColumnReads | None:
        if self.b.width == 1 < self.a.width:
            return [(self.a, columns)]
        heads = whole_units(columns, self.span)
        return None if heads is None else [(self.a, columns), (self.b, heads)]
