"""A checkpoint with its plan and its source of weights."""

from dataclasses import dataclass
from pathlib import Path

from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.weights import unstacked
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.weights import CheckpointWeights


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
        matrices = [name for name, spec in unstacked(self.plan.weights).items() if spec.columns]
        names = {part.format.name for name in matrices for part in self.weights.parts(name)}
        return ", ".join(sorted(names))
