"""Translates between GGUF's metadata and the configs of transformers, for every family."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.layouts import REQUIRED_KEYS, GgufHeader, GgufLayout
from tokenmill.loaders.files import damaged
from tokenmill.loaders.gguf.header import Metadata, as_written
from tokenmill.loaders.gguf.unread_keys import refuse_unread_keys
from tokenmill.system.tracked import TrackedDict

VERSION_KEY = "tokenmill.format_version"
FORMAT_VERSION = 1
"""Of the keys that start with `tokenmill.`, which other programs pass over."""
OWN_LAYOUT_VERSION = 2
"""Of the files in tokenmill's own layout, and so the latest version that can be read."""
ROPE_DIVISORS = "rope_freqs.weight"
GENERATION_KEY = "tokenmill.generation_config"
"""All of generation_config.json, of which GGUF has keys for a part."""

_EMBEDDING = "token_embd.weight"
_MOST_BLOCKS = 4096
_MODEL_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}
EXPERT_KEYS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
# Zero means that the model has none of it.
_OPTIONAL_KEYS = {
    "rms_norm_eps": "attention.layer_norm_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_nextn_predict_layers": "nextn_predict_layers",
    **EXPERT_KEYS,
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_ROPE_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
# llama.cpp's converter writes these, but its engine does not read them.
_YARN_KEYS = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
_SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "repeat_last_n": "general.sampling.penalty_last_n",
}
_SUPPRESSED_TOKENS = {"suppress_tokens": "tokenizer.ggml.suppress_tokens"}


def check_version(metadata: Metadata) -> None:
    if (version := metadata.get(VERSION_KEY, int) or 0) > OWN_LAYOUT_VERSION:
        raise ModelLoadError(
            f"{metadata.path} has the {VERSION_KEY} {version}, and this tokenmill reads "
            f"{OWN_LAYOUT_VERSION}. Upgrade it."
        )


def read_config(
    metadata: Metadata,
    shapes: Mapping[str, tuple[int, ...]],
    read_vector: Callable[[str], list[float]],
    layout: GgufLayout,
    read_elsewhere: Iterable[str] = (),
) -> dict[str, Any]:
    """The config.json of a file with this metadata and tensors; see `GgufHeader` for the rest.

    It refuses any key of the architecture that is read neither here nor elsewhere.
    """
    prefix = f"{layout.architecture}."
    values = metadata.values
    own = {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}
    read = {*read_elsewhere, "rope.dimension_count"}
    header = GgufHeader(TrackedDict(values | own, read), shapes, read_vector, VERSION_KEY in values)
    own = TrackedDict(own, read)
    for key in ("embedding_length", "block_count"):
        if metadata.require(prefix + key, int) <= 0:
            raise damaged(metadata.path, f"{prefix}{key} is not positive")
    layers = _count_layers(metadata, prefix)
    shared = {*_MODEL_KEYS.values(), *_OPTIONAL_KEYS.values()}
    own |= {key: _one_value(own[key], layers) for key in shared & own.keys()}
    heads = own.get("attention.head_count")
    has_head_size = "head_dim" in layout.keys or "attention.key_length" in own
    if not has_head_size and (type(heads) is not int or heads <= 0):
        raise damaged(metadata.path, f"{prefix}attention.head_count is not positive")
    if _EMBEDDING not in shapes:
        raise damaged(metadata.path, f"it lacks the tensor {_EMBEDDING}")

    config = {name: value for name, value in _pick(own, _OPTIONAL_KEYS).items() if value}
    config |= _pick(own, {**_MODEL_KEYS, **layout.keys})
    config["num_hidden_layers"] = layers
    if not has_head_size:
        config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    head_size = config.get("head_dim")
    if type(head_size) is not int or head_size <= 0:
        raise damaged(metadata.path, f"its heads have the size {head_size!r}")
    rotated = metadata.get(prefix + "rope.dimension_count", int)
    config |= {
        "vocab_size": shapes[_EMBEDDING][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": header.has_in_layer("attn_output.bias"),
        "mlp_bias": header.has_in_layer("ffn_up.bias"),
        "rope_scaling": _rope_scaling(header),
        "partial_rotary_factor": 1 if rotated is None else rotated / head_size,
    }
    shared_entries = TrackedDict(config)
    own_entries = layout.config(header, shared_entries)
    refuse_unread_keys(metadata, layout, read)
    if "sliding_window" in config.keys() - shared_entries.read - own_entries.keys():
        # A window is the one shared setting that leaves no trace in the tensors.
        config[REQUIRED_KEYS] = {"sliding_window": prefix + _OPTIONAL_KEYS["sliding_window"]}
    return {"model_type": layout.model_type} | config | own_entries


def _count_layers(metadata: Metadata, prefix: str) -> int:
    """`block_count` includes the layers that only predict further tokens (MTP), which come last."""
    blocks = metadata.require(prefix + "block_count", int)
    further = metadata.get(prefix + "nextn_predict_layers", int) or 0
    if not 0 <= further < blocks:
        raise damaged(metadata.path, f"{further} of its {blocks} layers predict further tokens")
    if blocks > _MOST_BLOCKS:
        raise damaged(metadata.path, f"it has {blocks} layers; the limit is {_MOST_BLOCKS}")
    return blocks - further


def _one_value(value: Any, layers: int) -> Any:
    """Of an array with a value for each layer, where 0 marks a layer without that part.

    It stays an array if the other layers differ, and `GgufHeader.per_layer` always has them all.
    """
    if not isinstance(value, list) or any(type(own) not in (int, float) for own in value):
        return value
    values = set(value[:layers]) - {0}
    return value[:layers] if len(values) > 1 else next(iter(values), 0)


def _rope_scaling(header: GgufHeader) -> dict[str, Any] | None:
    scaling = _pick(header.metadata, _ROPE_KEYS | _YARN_KEYS)
    if "rope.scale_linear" in header.metadata:  # The oldest files' spelling.
        scaling.setdefault("factor", header.metadata["rope.scale_linear"])
    if scaling.get("rope_type") == "none" or scaling.get("factor") in (None, 0):
        scaling = {}
    else:
        scaling.setdefault("rope_type", "linear")
    if scaling.get("rope_type") == "yarn":
        scaling |= _yarn_scale(header.metadata)
    if ROPE_DIVISORS in header.shapes:
        scaling["divisors"] = header.read_vector(ROPE_DIVISORS)
    return scaling or None


def _yarn_scale(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The settings for YaRN's factor on the cosines and sines."""
    settings = {}
    if strength := metadata.get("rope.scaling.yarn_log_multiplier"):
        settings = {"mscale": 1, "mscale_all_dim": strength}
    factor = metadata.get("rope.scaling.yarn_attn_factor")
    if "rope.scaling.attn_factor" in metadata:
        return settings | {"attn_factor": metadata["rope.scaling.attn_factor"]}
    if factor is None:
        return settings
    # The converter writes this key for `attention_factor`, which replaces YaRN's factor, and for
    # `attn_factor`, which multiplies it. YaRN never flattens attention, so below 1 it multiplies.
    multiplies = isinstance(factor, float) and factor < 1
    return settings | {"attn_factor" if multiplies else "attention_factor": factor}


def read_generation_config(metadata: Metadata) -> dict[str, Any]:
    if (text := metadata.get(GENERATION_KEY, str)) is None:
        found = _pick(metadata.values, _SAMPLING_KEYS | _SUPPRESSED_TOKENS)
        return {name: as_written(value) for name, value in found.items()}
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError, RecursionError):
        raise damaged(metadata.path, f"{GENERATION_KEY} is no JSON object") from None


def write_settings(
    config: Mapping[str, Any], generation_config: Mapping[str, Any], layout: GgufLayout
) -> dict[str, Any]:
    """The metadata for a config that has every value, with its floats as floats."""
    own = {key: config[name] for name, key in _MODEL_KEYS.items()}
    own |= dict.fromkeys(("attention.value_length", "rope.dimension_count"), config["head_dim"])
    own["vocab_size"] = config["vocab_size"]
    own |= {_ROPE_KEYS[name]: value for name, value in config["rope_scaling"].items()}
    further_keys = {**EXPERT_KEYS, **layout.keys}
    own |= {key: config[name] for name, key in further_keys.items() if name in config}
    metadata = {f"{layout.architecture}.{key}": value for key, value in own.items()}
    for name, key in _SAMPLING_KEYS.items():
        if (value := generation_config.get(name)) is not None and value >= 0:
            metadata[key] = int(value) if name in ("top_k", "repeat_last_n") else float(value)
    return metadata | {GENERATION_KEY: json.dumps(generation_config)}


def _pick(values: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    return {name: values[key] for name, key in keys.items() if key in values}
