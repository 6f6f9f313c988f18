"""The weights of manifold-constrained hyper-connections (mHC; Xie et al., 2025)."""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenmill.ir.ops import Op, Shape, Value
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class StreamWeights(Op):
    """Turns logits into the weights by which a block reads, writes and mixes n residual streams.

    The logits and the result have those three parts, of n, n and n * n columns, or only the first.
    Each part is multiplied by its value of `scales`, and `bias` is added. Then reading takes
    sigmoid + epsilon, and writing 2 * sigmoid. The mixing matrix starts as the softmax of each row
    plus epsilon. Sinkhorn's iteration divides it by its sums plus epsilon: `iterations` times by
    those of the columns, and in between by those of the rows.
    """

    title = "several residual streams"
    topic = "streams"

    logits: Value
    streams: int
    scales: str
    bias: str
    epsilon: float
    iterations: int = 1

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the parts."""
        count = self.streams
        return (count,) if self.logits.width == count else (count, count, count * count)

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        fault = f"{self.logits.width} logits do not fit {self.streams} streams"
        self.require(self.logits.width == sum(self.widths), fault)
        self.require(self.iterations >= 1, "it needs at least one iteration")
        self.require_vector(weights, self.scales, len(self.widths))
        self.require_vector(weights, self.bias, self.logits.width)
        return [self.logits.shape]

    def weight_names(self) -> Iterator[str | None]:
        yield from (self.scales, self.bias)
