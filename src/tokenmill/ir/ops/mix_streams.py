"""Sums over several residual streams (hyper-connections; Zhu et al., 2024)."""

from dataclasses import dataclass

from tokenmill.ir.ops import Op, Shape, Value
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class MixStreams(Op):
    """Stream j of the result is the sum over i of weights[i, j] * (stream i of x).

    x: [rows, inputs * size]; weights: [rows, inputs * outputs], or ones; the result: [rows,
    outputs * size]. With one output it reads the streams, and with one input it writes to them.
    """

    title = "several residual streams"
    topic = "streams"

    x: Value
    size: int
    out_streams: int
    weights: Value | None = None

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        inputs, rest = divmod(self.x.width, self.size)
        self.require(not rest, f"streams of {self.size} do not divide {self.x.width}")
        fits = self.weights is None or self.weights.width == inputs * self.out_streams
        self.require(fits, "each pair of an input and an output needs a weight")
        return [Shape(self.x.rows, self.out_streams * self.size)]
