"""How much of a looked-up value each residual stream takes (Engram; Cheng et al., 2026)."""

from dataclasses import dataclass

from tokenmill.ir.ops import Op, Shape, Value
from tokenmill.ir.weights import WeightSpecs

SMALLEST_SCORE = 1e-6


@dataclass(frozen=True)
class StreamGate(Op):
    """sigmoid(sign(s) * sqrt(max(|s|, SMALLEST_SCORE))), where s = query . key / sqrt(size).

    queries and keys: [rows, streams * size]; the result: [rows, streams].
    """

    title = "several residual streams"
    topic = "streams"

    queries: Value
    keys: Value
    size: int

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        streams, rest = divmod(self.keys.width, self.size)
        fits = not rest and self.queries.width == self.keys.width
        self.require(fits, f"queries and keys must be equally many streams of {self.size}")
        return [Shape(self.keys.rows, streams)]
