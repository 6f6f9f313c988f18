"""Elementwise functions, and scaling."""

from dataclasses import dataclass, replace

from tokenmill.ir.ops import Activation, ColumnReads, Op, Shape, Value
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.splitting import Columns
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Activate(Op):
    """function(x * before) * after"""

    x: Value
    function: Activation
    before: float = 1.0
    after: float = 1.0

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        return [self.x.shape]

    def fused_with(self, previous: Op) -> Op | None:
        if not isinstance(previous, Linear) or previous.has_epilogue:
            return None
        if self.x != previous.out or not self.before == self.after == 1:
            return None
        return replace(previous, out=self.out, function=self.function)

    def columns_read(self, columns: Columns) -> ColumnReads:
        return [(self.x, columns)]
