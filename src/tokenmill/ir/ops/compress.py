"""Pooling of each block of tokens into one row, for compressed and sparse attention."""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenmill.ir.ops import Op, Shape, Value
from tokenmill.ir.state import StateGroup, recurrent
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Compress(Op):
    """For each token, the weighted mean of x over its block of `stride` tokens so far.

    Each column has its own weights: the softmax over the tokens of `gates` plus `bias`, which is a
    matrix of [place in the block, column]. Without both, the mean is plain. The state is that of an
    online softmax (Milakov and Gimelshein, 2018), so it does not grow with the stride.
    """

    title = "compressed attention"
    topic = "sparse"

    x: Value
    stride: int
    gates: Value | None = None
    bias: str | None = None
    overlaps: bool = False
    """Whether x has two halves, of which the first counts in the next block's mean instead."""

    @property
    def halves(self) -> int:
        return 1 + self.overlaps

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        width = self.x.width
        self.require(self.x.rows == "tokens", "it needs every token")
        self.require(self.stride >= 1, "the stride must be positive")
        self.require(width % self.halves == 0, f"{width} columns have no halves")
        self.require(self.gates is None or self.gates.width == width, "each column needs a gate")
        if self.bias is not None:
            fits = (weights[self.bias].rows, weights[self.bias].columns) == (self.stride, width)
            self.require(fits, f"{self.bias} must be a matrix of [{self.stride}, {width}]")
        return [Shape("tokens", width // self.halves)]

    def weight_names(self) -> Iterator[str | None]:
        yield self.bias

    def state(self) -> StateGroup:
        """For each column of x: the largest gate, the sum of weights, and the weighted sum."""
        return recurrent(3, self.x.width)
