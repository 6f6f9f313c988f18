"""Clipping of activations."""

from dataclasses import dataclass

from tokenmill.ir.ops import ColumnReads, Op, Shape, Value
from tokenmill.ir.splitting import Columns
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Clamp(Op):
    """Each value of x, but at least -limit and at most limit."""

    x: Value
    limit: float

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        self.require(self.limit > 0, "the limit must be positive")
        return [self.x.shape]

    def columns_read(self, columns: Columns) -> ColumnReads:
        return [(self.x, columns)]
