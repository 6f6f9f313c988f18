"""Refuses an architecture that nothing here runs, and says what would run it."""

from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.checkpoint import Checkpoint
from tokenmill.loaders.sources.selection import ArchitectureCheck
from tokenmill.models.family import find_gguf_layout, is_native
from tokenmill.system import hardware


def describe_architecture(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    name = names[0] if isinstance(names, list) and names else "The architecture"
    return f"{name} (model_type {config.get('model_type')!r})"


def needs_transformers(checkpoint: Checkpoint) -> bool:
    """Whether no family has this architecture, so that it can run only through transformers."""
    return checkpoint.container == "safetensors" and not is_native(checkpoint.config)


def require_runnable(config: Mapping[str, Any], origin: str) -> None:
    """Raises unless a family or transformers runs the model of this config.json."""
    if is_native(config):
        return
    heading = f"{origin}: {describe_architecture(config)} has no native kernels"
    if not hardware.has_extra("transformers"):
        raise ModelLoadError(
            f"{heading}. To use it slowly through transformers, "
            f"run `{hardware.install_command('transformers')}`."
        )
    from tokenmill.backends.fallback.backend import refusal_of

    if (refusal := refusal_of(config)) is not None:
        raise ModelLoadError(f"{heading}, and {refusal}.")


ARCHITECTURE_CHECK = ArchitectureCheck(require_runnable, find_gguf_layout)
