"""Clipping of activations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tokenmill.ir.ops import ColumnReads, Op, Shape, Value
from tokenmill.ir.splitting import Columns
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Clamp(Op):
    """Each value of x, but at least -limit and at most limit."""

    x: Value
    limit: float | None = None
    bounds: str | None = None
    """In place of `limit`, a learned vector of the least and the greatest value."""

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        self.require((self.limit is None) != (self.bounds is None), "it needs a limit or bounds")
        self.require(self.limit is None or self.limit > 0, "the limit must be positive")
        self.require_vector(weights, self.bounds, 2)
        return [self.x.shape]

    def weight_names(self) -> Iterator[str | None]:
        yield self.bounds

    def options(self) -> Mapping[str, bool]:
        return {"bounds": self.bounds is not None}

    def columns_read(self, columns: Columns) -> ColumnReads:
        return [(self.x, columns)]
