"""The joining of columns over the ranks of tensor parallelism."""

from dataclasses import dataclass

import numpy as np

from tokenmill.ir.ops import Op, Shape, Value
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class AllGather(Op):
    """Every rank's x, side by side in the order of the ranks."""

    title = "tensor parallelism"

    x: Value
    edges: tuple[int, ...]
    """Each rank's first column in the result, and then the result's width."""
    root_only: bool = False
    """Whether only rank 0 needs the result."""

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        self.require(self.x.width in np.diff(self.edges), "x is no rank's share of the columns")
        return [Shape(self.x.rows, self.edges[-1])]
