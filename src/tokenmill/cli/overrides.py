"""MLC LLM's `--overrides key=value;key=value`."""

from collections.abc import Callable
from typing import Any

from tokenmill.contracts.errors import ConfigError

_READERS: dict[str, Callable[[str], object]] = {
    "attention_sink_size": int,
    "context_window_size": int,
    "gpu_memory_utilization": float,
    "max_history_size": int,
    "max_num_sequence": int,
    "max_total_seq_length": int,
    "opt": str,
    "pipeline_parallel_stages": int,
    "prefill_chunk_size": int,
    "prefill_mode": str,
    "prefix_cache_max_num_recycling_seqs": int,
    "prefix_cache_mode": str,
    "sliding_window_size": int,
    "spec_draft_length": int,
    "spec_tree_width": int,
    "tensor_parallel_shards": int,
}
_FIELDS = {
    "context_window_size": "max_single_sequence_length",
    "max_total_seq_length": "max_total_sequence_length",
}


def config_fields(overrides: str, **flags: object) -> dict[str, Any]:
    """The fields of an EngineConfig, from the overrides and from the flags that were given."""
    fields = {name: value for name, value in flags.items() if value is not None}
    for piece in filter(str.strip, overrides.split(";")):
        key, has_value, text = (part.strip() for part in piece.partition("="))
        if key not in _READERS or not has_value:
            raise ConfigError(
                f"--overrides: {piece.strip()!r} is not key=value "
                f"with one of {', '.join(_READERS)}."
            )
        try:
            value = _READERS[key](text)
        except ValueError:
            raise ConfigError(f"--overrides: {text!r} is not a valid {key}.") from None
        earlier = fields.setdefault(_FIELDS.get(key, key), value)
        if earlier != value:
            raise ConfigError(f"{key} is given twice, as {earlier} and as {value}.")
    return fields
