"""The attention temperature of Llama 4 and Ministral 3, which sharpens attention in long texts."""

from dataclasses import dataclass

from tokenmill.ir.ops import Op, Shape
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class PositionScale(Op):
    """1 + strength * log(1 + floor((position + offset) / period)), as [tokens, 1].

    A family multiplies its queries by it.
    """

    is_recomputed = True

    period: int
    strength: float
    offset: int = 0

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        self.require(self.period > 0, "the period must be positive")
        self.require(self.offset >= 0, "the offset must not be negative")
        return [Shape("tokens", 1)]
