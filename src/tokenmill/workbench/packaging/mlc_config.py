"""Reads MLC LLM's mlc-package-config.json."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tokenmill.contracts.errors import ConfigError
from tokenmill.workbench.packaging.model import Target

_Size = Annotated[int, Field(ge=-1)] | None


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class _Overrides(_Strict):
    context_window_size: _Size = None
    prefill_chunk_size: _Size = None
    sliding_window_size: _Size = None
    attention_sink_size: _Size = None
    max_batch_size: _Size = None  # A package always holds one sequence.
    tensor_parallel_shards: Literal[1] | None = None
    pipeline_parallel_stages: Literal[1] | None = None


class ListedModel(_Strict):
    model: str
    model_id: Annotated[str, Field(pattern=r"^\w[\w .+@()-]*$", max_length=200)]
    """It names the package's folder."""
    overrides: _Overrides = _Overrides()
    # These three are for MLC's compiler and its apps.
    estimated_vram_bytes: float | None = None
    bundle_weight: bool | None = None
    model_lib: str | None = None

    @property
    def engine_fields(self) -> dict[str, Any]:
        own = self.overrides
        sizes = {
            "max_single_sequence_length": own.context_window_size,
            "prefill_chunk_size": own.prefill_chunk_size,
            "sliding_window_size": own.sliding_window_size,
            "attention_sink_size": own.attention_sink_size,
        }
        # MLC LLM writes -1 for what is not set.
        return {name: size for name, size in sizes.items() if size is not None and size > 0}


class PackageConfig(_Strict):
    device: Literal["iphone", "macabi", "android", "webgpu"]
    model_list: Annotated[list[ListedModel], Field(min_length=1)]
    model_lib_path_for_prepare_libs: dict[str, str] | None = None

    @property
    def target(self) -> Target:
        return "web" if self.device == "webgpu" else "native"


def read_package_config(path: Path) -> PackageConfig:
    try:
        config = PackageConfig.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        raise ConfigError(f"{path}: {place}: {first['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None
    seen: set[str] = set()
    for listed in config.model_list:
        if listed.model_id.lower() in seen:  # Some file systems ignore case.
            raise ConfigError(f"{path}: the model_id {listed.model_id!r} is given twice.")
        seen.add(listed.model_id.lower())
    return config
