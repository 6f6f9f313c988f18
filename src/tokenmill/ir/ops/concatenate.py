"""Two values side by side."""

from dataclasses import dataclass

from tokenmill.ir.ops import Op, Shape, Value
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Concatenate(Op):
    """The columns of a, and then those of b."""

    topic = "latent"

    a: Value
    b: Value

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        return [Shape(self.a.rows, self.a.width + self.b.width)]
