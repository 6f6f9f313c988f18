"""The gate of SwiGLU and its relatives (Shazeer, 2020)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.ir.ops import Activation, ColumnReads, Op, Shape, Value
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.splitting import Columns
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Gate(Op):
    """function(the first half of x's columns) * the second half"""

    x: Value
    function: Activation
    limit: float | None = None
    """The first half is first clamped to at most this, and the second to within this of 0."""

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        self.require(self.x.width % 2 == 0, f"{self.x.width} columns have no halves")
        return [Shape(self.x.rows, self.x.width // 2)]

    def options(self) -> Mapping[str, bool]:
        return {"limit": self.limit is not None}

    def fused_with(self, previous: Op) -> Op | None:
        if self.limit is not None:
            return None
        if not isinstance(previous, Linear) or previous.has_epilogue or self.x != previous.out:
            return None
        return replace(previous, out=self.out, function=self.function, gated=True)

    def columns_read(self, columns: Columns) -> ColumnReads:
        return [(self.x, np.concatenate([columns, self.out.width + columns]))]
