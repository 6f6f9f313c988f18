"""A checkpoint with its plan and its source of weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.weights import unstacked
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.weights import CheckpointWeights
from tokenmill.quant.formats import Format


@dataclass(frozen=True)
class OpenedModel:
    path: Path
    checkpoint: Checkpoint
    plan: ModelPlan
    weights: CheckpointWeights
    optional_tensors: frozenset[str]
    """The stored tensors that the config does not announce, and whose presence shaped the plan."""

    @property
    def formats(self) -> str:
        """The formats that the matrices will run in, for the start-up message."""
        return ", ".join(sorted({format.name for format in self._matrix_formats()}))

    @property
    def has_integer_weights(self) -> bool:
        return any(format.is_integer for format in self._matrix_formats())

    def _matrix_formats(self) -> Iterator[Format]:
        matrices = (name for name, spec in unstacked(self.plan.weights).items() if spec.columns)
        return (part.format for name in matrices for part in self.weights.parts(name))
