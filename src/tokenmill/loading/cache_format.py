"""Chooses the format of a model's KV cache."""

from typing import Literal

from tokenmill.backends.cpu.state import fastest_cache_format
from tokenmill.contracts.backend import Backend
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import CacheFormat
from tokenmill.loading.opened import OpenedModel
from tokenmill.native import _native


def chosen_cache_format(
    asked: Literal["auto"] | CacheFormat, model: OpenedModel, backend: Backend
) -> CacheFormat:
    if asked != "auto":
        return asked
    is_cpu = backend.kernels in _native.supported_instruction_sets()
    return fastest_cache_format(model.has_integer_weights) if is_cpu else "f16"


def smaller_cache_format(plan: ModelPlan, backend: Backend) -> CacheFormat | None:
    """The next smaller format, if the model has a KV cache and the back end takes that format."""
    if plan.cache_format == "q4" or all(group.kind == "recurrent" for group in plan.state):
        return None
    smaller: CacheFormat = "q4" if plan.cache_format == "q8" else "q8"
    return None if backend.refusal(plan.with_cache_format(smaller)) else smaller
