"""A learned vector as a value."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tokenmill.ir.ops import ColumnReads, Op, RowSet, Shape
from tokenmill.ir.splitting import Columns, WeightSlicer
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Constant(Op):
    """The vector `weight`, repeated in every row."""

    is_recomputed = True

    weight: str
    rows: RowSet = "tokens"

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        self.require(weights[self.weight].columns is None, f"{self.weight} must be a vector")
        return [Shape(self.rows, weights[self.weight].rows)]

    def weight_names(self) -> Iterator[str | None]:
        yield self.weight

    def columns_read(self, columns: Columns) -> ColumnReads:
        return []

    def for_columns(self, columns: Columns, slicer: WeightSlicer) -> Op:
        return replace(self, weight=slicer.rows(self.weight, columns))
