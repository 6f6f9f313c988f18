"""RMSNorm, LayerNorm and GroupNorm."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tokenmill.ir.ops import ColumnReads, Op, Shape, Value
from tokenmill.ir.splitting import Columns, WeightSlicer, whole_units
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Norm(Op):
    """Scales each `group` of columns to a mean square of 1, then applies `weight` and `bias`.

    With `centers` the group's mean is subtracted first, as in LayerNorm. A weight or bias that is
    shorter than a row repeats, so that all heads can share one.
    """

    x: Value
    group: int
    epsilon: float
    centers: bool = False
    weight: str | None = None
    bias: str | None = None

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        width = self.x.width
        self.require(width % self.group == 0, f"groups of {self.group} do not divide {width}")
        for name in filter(None, self.weight_names()):
            fits = weights[name].columns is None and width % weights[name].rows == 0
            self.require(fits, f"{name} must be a vector whose length divides {width}")
        return [self.x.shape]

    def weight_names(self) -> Iterator[str | None]:
        yield from (self.weight, self.bias)

    def columns_read(self, columns: Columns) -> ColumnReads | None:
        if self.group == self.x.width or whole_units(columns, self.group) is None:
            return None
        return [(self.x, columns)]

    def for_columns(self, columns: Columns, slicer: WeightSlicer) -> Op:
        def sliced(name: str | None) -> str | None:
            if name is None or slicer.spec(name).rows == self.group:
                return name
            return slicer.rows(name, columns % slicer.spec(name).rows)

        return replace(self, weight=sliced(self.weight), bias=sliced(self.bias))
