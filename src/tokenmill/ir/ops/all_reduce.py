"""The sum over the ranks of tensor parallelism."""

from dataclasses import dataclass

from tokenmill.ir.ops import Op, Shape, Value
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class AllReduce(Op):
    """The sum of every rank's x."""

    title = "tensor parallelism"

    x: Value
    root_only: bool = False
    """Whether only rank 0 needs the result."""

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        return [self.x.shape]
