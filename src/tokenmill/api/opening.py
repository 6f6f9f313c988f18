"""From a model's name to its plan and its weights, before anything is loaded."""

from dataclasses import dataclass, replace
from pathlib import Path

from tokenmill.contracts.errors import ConfigError
from tokenmill.ir.plan import ModelPlan
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.recognize import read_checkpoint
from tokenmill.loaders.sources.locate import locate
from tokenmill.loaders.weights import CheckpointWeights
from tokenmill.models.config import Wishes
from tokenmill.models.registry import plan_model
from tokenmill.quant.recipes import OWN_RECIPES, RECIPES, Recipe


@dataclass(frozen=True)
class OpenedModel:
    path: Path
    checkpoint: Checkpoint
    plan: ModelPlan
    weights: CheckpointWeights

    @property
    def formats(self) -> str:
        matrices = [name for name, spec in self.plan.weights.items() if spec.columns]
        names = {part.format.name for name in matrices for part in self.weights.parts(name)}
        return ", ".join(sorted(names))


def open_model(name: str, quantization: str | None = None) -> OpenedModel:
    if quantization is not None:
        find_recipe(quantization)
    path = locate(name)
    return open_checkpoint(path, read_checkpoint(path), quantization, Wishes())


def open_checkpoint(
    path: Path, checkpoint: Checkpoint, quantization: str | None, wishes: Wishes
) -> OpenedModel:
    recipe = None if quantization is None else find_recipe(quantization)
    wishes = replace(wishes, pooling=checkpoint.pooling, stored_tensors=checkpoint.tensors.arrays)
    plan = plan_model(checkpoint.config, checkpoint.config_origin, wishes)
    if quantization is not None and quantization.lower() == checkpoint.scheme:
        recipe = None
    return OpenedModel(path, checkpoint, plan, CheckpointWeights(checkpoint.tensors, plan, recipe))


def find_recipe(quantization: str) -> Recipe:
    if (recipe := RECIPES.get(str(quantization).lower())) is None:
        raise ConfigError(
            f"quantization must be {', '.join(OWN_RECIPES)} or a scheme of MLC LLM such as "
            f"q4f16_1, not {quantization!r}. To choose among GGUF files, write MODEL:Q4_K_M."
        )
    return recipe
