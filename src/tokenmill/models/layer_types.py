"""Models that mix sliding-window layers with full ones: the pattern, and each kind's RoPE."""

from collections.abc import Iterable, Mapping
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.layouts import GgufHeader
from tokenmill.models.config import Config

_ORIGIN = "The GGUF file"


def periodic_pattern(layers: int, period: int, first_full: int = -1) -> tuple[bool, ...]:
    """Which layers slide, if one in each `period` does not. By default that is its last."""
    return tuple((index - first_full) % period != 0 for index in range(layers))


def read_rope_layers(config: Config, layers: int) -> tuple[bool, ...]:
    """Which layers apply RoPE, in models that leave it out of some (NoPE, arXiv:2501.18795)."""
    flags = config.values.get("no_rope_layers", [])  # Despite its name, 1 means RoPE.
    config.ignore("no_rope_layer_interval")
    if flags == []:
        return periodic_pattern(layers, config.size("no_rope_layer_interval", 4))
    if not isinstance(flags, list) or len(flags) < layers or any(f not in (0, 1) for f in flags):
        raise config.error(f"no_rope_layers must be a list of {layers} zeros and ones")
    return tuple(map(bool, flags))


def layer_types_of(sliding_layers: Iterable[object]) -> list[str]:
    return ["sliding_attention" if slides else "full_attention" for slides in sliding_layers]


def layer_types_from_gguf(
    header: GgufHeader, config: Mapping[str, Any], period: int, first_full: int = -1
) -> list[str]:
    """A file has a flag for each layer, or a period, or else the architecture's `period`."""
    layers = config["num_hidden_layers"]
    pattern = header.metadata.get("attention.sliding_window_pattern", period)
    if not config.get("sliding_window"):
        return layer_types_of([False] * layers)
    if isinstance(pattern, list) and len(pattern) >= layers:
        return layer_types_of(pattern[:layers])
    period = gguf_size(header, "attention.sliding_window_pattern", period)
    return layer_types_of(periodic_pattern(layers, period, first_full))


def ropes_from_gguf(
    header: GgufHeader, config: Mapping[str, Any], sliding_head_size: int
) -> dict[str, Any]:
    """The config's entries where only the full layers have the file's RoPE scaling."""
    share = config["partial_rotary_factor"]
    if "rope.dimension_count_swa" in header.metadata:
        share = gguf_size(header, "rope.dimension_count_swa") / sliding_head_size
    sliding = {
        "rope_type": "default",
        "rope_theta": header.metadata.get("rope.freq_base_swa"),
        "partial_rotary_factor": share,
    }
    full = dict(config["rope_scaling"] or {})
    if "rope.scaling.attn_factor" in header.metadata and "attn_factor" in full:
        # Only Ollama writes that key for these models, and gives it YaRN's whole factor.
        full["attention_factor"] = full.pop("attn_factor")
    ropes = {"full_attention": full, "sliding_attention": sliding}
    return {"rope_scaling": None, "rope_parameters": ropes}


def gguf_sizes(header: GgufHeader, key: str, layers: int) -> list[int]:
    """A positive whole number for each layer, whether the file has one or an array."""
    values = header.per_layer(key)
    if len(values) != layers:
        raise ModelLoadError(f"{_ORIGIN}: {key} must have {layers} entries, not {len(values)}")
    return [Config({key: value}, _ORIGIN).size(key) for value in values]


def gguf_size(header: GgufHeader, key: str, default: int | None = None) -> int:
    """The value of one metadata key, checked to be a positive whole number."""
    return Config({key: header.metadata.get(key)}, _ORIGIN).size(key, default)
