"""Finds a checkpoint's family by its `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenmill.ir.plan import ModelPlan
from tokenmill.models import llama, qwen2, qwen3
from tokenmill.models.config import Config

FAMILIES: dict[str, Callable[[Config], ModelPlan]] = {
    "llama": llama.plan,
    "qwen2": qwen2.plan,
    "qwen3": qwen3.plan,
}


def plan_model(config_values: Mapping[str, Any], origin: str = "config.json") -> ModelPlan:
    config = Config(config_values, origin)
    return FAMILIES[config.choice("model_type", tuple(FAMILIES))](config)
