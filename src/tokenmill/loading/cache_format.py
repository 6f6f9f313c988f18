"""Chooses the format of a model's KV cache."""

import platform
from typing import Literal

from tokenmill.contracts.backend import Backend
from tokenmill.ir.state import CacheFormat
from tokenmill.loading.opened import OpenedModel
from tokenmill.native import _native


def chosen_cache_format(
    asked: Literal["auto"] | CacheFormat, model: OpenedModel, backend: Backend
) -> CacheFormat:
    """x86 multiplies 16-bit integers faster than floats, and Arm does not.

    Quantized weights already meet 8-bit activations, so q16 adds no error that could be measured.
    Other models keep the arithmetic of floats throughout.
    """
    if asked != "auto":
        return asked
    is_cpu = backend.kernels in _native.supported_instruction_sets()
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return "q16" if is_cpu and is_x86 and model.has_integer_weights else "f16"
