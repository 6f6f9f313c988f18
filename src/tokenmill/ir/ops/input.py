"""A program's named inputs."""

from dataclasses import dataclass
from typing import Literal

from tokenmill.ir.ops import DType, Op, Program, Shape, Value
from tokenmill.ir.weights import WeightSpecs

POSITION_AXES = "positions"
"""The input of a decoder that has each token's time, height and width."""
DEEPSTACK = "deepstack"
"""The input of a decoder that has a picture's rows for its first layers, side by side."""


@dataclass(frozen=True)
class Input(Op):
    """The array `Batch.inputs[name]`, of [tokens, width]."""

    is_recomputed = True

    name: str
    width: int
    dtype: DType = "f32"
    default: Literal["positions", "zeros"] | None = None
    """What each column holds where the batch has no such array."""

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        return [Shape("tokens", self.width, self.dtype)]


def inputs_of(program: Program) -> dict[str, Value]:
    return {op.name: op.out for op in program.ops if isinstance(op, Input)}
