"""The step from all of a batch's tokens to those whose results are wanted."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.ir.ops import ColumnReads, Op, Shape, Value
from tokenmill.ir.splitting import Columns
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class OutputRows(Op):
    """The rows of x that `Batch.out_rows` names. Each has the next `span - 1` rows beside it."""

    x: Value
    span: int = 1
    interleaves: bool = False
    """Whether those rows' first values come first, and so on, as from torch's `unfold`."""

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        self.require(self.x.rows == "tokens", "it needs every token")
        return [Shape("outputs", self.span * self.x.width)]

    def options(self) -> Mapping[str, bool]:
        return {"span": self.span > 1, "interleaves": self.interleaves}

    def columns_read(self, columns: Columns) -> ColumnReads | None:
        return [(self.x, columns)] if self.span == 1 else None
