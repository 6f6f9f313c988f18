"""Sums over heads."""

from dataclasses import dataclass

from tokenmill.ir.ops import ColumnReads, Op, Shape, Value
from tokenmill.ir.splitting import Columns, columns_of
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class SumGroups(Op):
    """The sum of each `group` consecutive columns: from [rows, n * group] to [rows, n]."""

    topic = "recurrent"

    x: Value
    group: int

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        width = self.x.width
        self.require(width % self.group == 0, f"groups of {self.group} do not divide {width}")
        return [Shape(self.x.rows, width // self.group)]

    def columns_read(self, columns: Columns) -> ColumnReads:
        return [(self.x, columns_of(columns, self.group))]
