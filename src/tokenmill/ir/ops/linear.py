"""Matrix product."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tokenmill.ir.ops import Activation, ColumnReads, Op, Shape, Value
from tokenmill.ir.splitting import Columns, WeightSlicer
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Linear(Op):
    """x @ weight.T + bias. x: [rows, inputs]; weight: [outputs, inputs]; bias: [outputs].

    The other fields are an epilogue that `fuse_linears` folds in: an `Activate`, or with `gated` a
    `Gate`, and then the addition of `residual`.
    """

    x: Value
    weight: str
    bias: str | None = None
    function: Activation = "identity"
    gated: bool = False
    residual: Value | None = None

    @property
    def has_epilogue(self) -> bool:
        return self.function != "identity" or self.gated or self.residual is not None

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        spec = weights[self.weight]
        fits = spec.columns == self.x.width and spec.members is None
        self.require(fits, f"{self.weight} must be one matrix of {self.x.width} columns")
        self.require_vector(weights, self.bias, spec.rows)
        width = spec.rows // 2 if self.gated else spec.rows
        fits = self.residual is None or self.residual.width == width
        self.require(fits, f"the residual must have {width} columns")
        return [Shape(self.x.rows, width)]

    def weight_names(self) -> Iterator[str | None]:
        yield from (self.weight, self.bias)

    def products(self) -> Iterator[tuple[str, int]]:
        yield self.weight, 1

    def options(self) -> Mapping[str, bool]:
        return {"epilogue": self.has_epilogue}

    def columns_read(self, columns: Columns) -> ColumnReads | None:
        return None if self.has_epilogue else []

    def for_columns(self, columns: Columns, slicer: WeightSlicer) -> "Linear":
        bias = self.bias and slicer.rows(self.bias, columns)
        return replace(self, weight=slicer.rows(self.weight, columns), bias=bias)
