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
    ServerError,
    TokenmillError,
)

if TYPE_CHECKING:
    from tokenmill.api.async_engine import AsyncEngine, AsyncMLCEngine
    from tokenmill.api.mlc.json_ffi import JSONFFIEngine
    from tokenmill.api.sync_engine import Engine, MLCEngine
    from tokenmill.client.async_client import AsyncClient
    from tokenmill.client.sync_client import Client
    from tokenmill.config.engine import EngineConfig
    from tokenmill.server.child_process import PopenServer

    __version__: str

__all__ = [
    "AsyncClient",
    "AsyncEngine",
    "AsyncMLCEngine",
    "BadRequestError",
    "Client",
    "ConfigError",
    "ConstraintError",
    "ContextLengthError",
    "Engine",
    "EngineClosedError",
    "EngineConfig",
    "EngineDeadError",
    "GenerationError",
    "JSONFFIEngine",
    "MLCEngine",
    "ModelLoadError",
    "PopenServer",
    "ServerError",
    "TokenmillError",
]

# Imported on first use, so that `tokenmill --help` does not wait for NumPy and pydantic.
_LAZY_MODULES = {
    "AsyncClient": "client.async_client",
    "AsyncEngine": "api.async_engine",
    "AsyncMLCEngine": "api.async_engine",
    "Client": "client.sync_client",
    "Engine": "api.sync_engine",
    "EngineConfig": "config.engine",
    "JSONFFIEngine": "api.mlc.json_ffi",
    "MLCEngine": "api.sync_engine",
    "PopenServer": "server.child_process",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("tokenmill")
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tokenmill.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
