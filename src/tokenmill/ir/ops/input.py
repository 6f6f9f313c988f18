"""A program's named inputs."""

from dataclasses import dataclass

from tokenmill.ir.ops import DType, Op, Program, Shape, Value
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Input(Op):
    """The array `Batch.inputs[name]`, of [tokens, width]."""

    is_recomputed = True

    name: str
    width: int
    dtype: DType = "f32"

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        return [Shape("tokens", self.width, self.dtype)]


def inputs_of(program: Program) -> dict[str, Value]:
    return {op.name: op.out for op in program.ops if isinstance(op, Input)}
