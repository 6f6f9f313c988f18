"""The engine's settings that `chat` and `run` share."""

from tokenmill.api.config import EngineConfig, checked_cache_format
from tokenmill.cli.overrides import config_fields


def interactive_config(
    kv_cache_dtype: str,
    kv_cache_dir: str | None,
    kv_cache_dir_size: str | None,
    speculative_mode: str,
    draft_model: str | None,
    tensor_parallel: int | None,
    pipeline_parallel: int | None,
    overrides: str,
) -> EngineConfig:
    fields = config_fields(
        overrides,
        mode="interactive",
        tensor_parallel_shards=tensor_parallel,
        pipeline_parallel_stages=pipeline_parallel,
        kv_cache_dtype=checked_cache_format(kv_cache_dtype),
        kv_cache_dir=kv_cache_dir,
        kv_cache_dir_size=kv_cache_dir_size,
        speculative_mode=speculative_mode,
        additional_models=[] if draft_model is None else [draft_model],
    )
    return EngineConfig(**fields)
