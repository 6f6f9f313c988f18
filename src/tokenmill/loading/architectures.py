"""Refuses an architecture that nothing here runs, and says what would run it."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.sources.selection import ArchitectureCheck
from tokenmill.models.family import find_gguf_layout, is_native


def describe_architecture(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    name = names[0] if isinstance(names, list) and names else "The architecture"
    return f"{name} (model_type {config.get('model_type')!r})"


def require_runnable(config: Mapping[str, Any], origin: str) -> None:
    """Raises unless a family or transformers runs the model of this config.json."""
    if is_native(config):
        return
    heading = f"{origin}: {describe_architecture(config)} has no native kernels"
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise ModelLoadError(
            f"{heading}. To run it slowly through transformers, "
            "`pip install 'tokenmill[transformers]'`."
        )
    from tokenmill.backends.fallback.backend import refusal_of

    if (refusal := refusal_of(config)) is not None:
        raise ModelLoadError(f"{heading}, and {refusal}.")


ARCHITECTURE_CHECK = ArchitectureCheck(require_runnable, find_gguf_layout)
