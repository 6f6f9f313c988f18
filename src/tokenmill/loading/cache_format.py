"""Chooses the format of a model's KV cache."""

from typing import Literal

from tokenmill.backends.cpu.state import fastest_cache_format
from tokenmill.contracts.backend import Backend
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
