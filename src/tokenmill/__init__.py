"""tokenmill: an LLM inference engine."""

import importlib
from typing import TYPE_CHECKING, Any

from tokenmill.contracts.errors import (
    BadRequestError,
    ConfigError,
    ConstraintError,
    ContextLengthError,
    EngineClosedError,
    EngineDeadError,
    GenerationError,
    ModelLoadError,
    TokenmillError,
)

if TYPE_CHECKING:
    from tokenmill.api.async_engine import AsyncEngine, AsyncMLCEngine
    from tokenmill.api.config import EngineConfig
    from tokenmill.api.sync_engine import Engine, MLCEngine

__all__ = [
    "AsyncEngine",
    "AsyncMLCEngine",
    "BadRequestError",
    "ConfigError",
    "ConstraintError",
    "ContextLengthError",
    "Engine",
    "EngineClosedError",
    "EngineConfig",
    "EngineDeadError",
    "GenerationError",
    "MLCEngine",
    "ModelLoadError",
    "TokenmillError",
]

# Imported on first use, so that `tokenmill --help` does not wait for NumPy and pydantic.
_LAZY_MODULES = {
    "AsyncEngine": "async_engine",
    "AsyncMLCEngine": "async_engine",
    "Engine": "sync_engine",
    "MLCEngine": "sync_engine",
    "EngineConfig": "config",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tokenmill.api.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
