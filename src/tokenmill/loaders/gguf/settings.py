"""Between the metadata of GGUF and the configs of transformers."""

import json
from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import ArrayCatalog
from tokenmill.loaders.files import damaged
from tokenmill.loaders.gguf.families import ARCHITECTURES, FileFacts
from tokenmill.loaders.gguf.header import Metadata
from tokenmill.loaders.gguf.windows import omitted_window

VERSION_KEY = "tokenmill.format_version"
FORMAT_VERSION = 1
"""Of the keys that start with `tokenmill.`, which other programs pass over."""
ROPE_DIVISORS = "rope_freqs.weight"
GENERATION_KEY = "tokenmill.generation_config"
"""All of generation_config.json, of which GGUF has keys for a part."""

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
# Zero means that the model has none of it.
_OPTIONAL_KEYS = {
    "rms_norm_eps": "attention.layer_norm_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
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
    "attention_factor": "rope.scaling.yarn_attn_factor",
}
# Each with the value that switches it off.
_UNSUPPORTED_KEYS = {
    "rope.dimension_sections": None,
    "pooling_type": 0,
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
_SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "repeat_last_n": "general.sampling.penalty_last_n",
}


def check_version(metadata: Metadata) -> None:
    if (version := metadata.get(VERSION_KEY, int) or 0) > FORMAT_VERSION:
        raise ModelLoadError(
            f"{metadata.path} has the {VERSION_KEY} {version}, and this tokenmill reads "
            f"{FORMAT_VERSION}. Upgrade it."
        )


def read_config(metadata: Metadata, arrays: ArrayCatalog) -> dict[str, Any]:
    architecture = metadata.require("general.architecture", str)
    if architecture not in ARCHITECTURES:
        raise ModelLoadError(
            f"{metadata.path} has the architecture {architecture[:80]!r}, which is not supported. "
            f"Use a model of {', '.join(sorted(ARCHITECTURES))}."
        )
    prefix = f"{architecture}."
    own = {
        key.removeprefix(prefix): v for key, v in metadata.values.items() if key.startswith(prefix)
    }
    for key, off in _UNSUPPORTED_KEYS.items():
        if own.get(key, off) != off and (architecture, key) != ("phi3", "rope.scaling.attn_factor"):
            raise ModelLoadError(
                f"{metadata.path} sets {key}, which is not supported. Use another model."
            )

    config = {name: value for name, value in _pick(own, _OPTIONAL_KEYS).items() if value}
    config |= _pick(own, _MODEL_KEYS)
    config |= {
        "model_type": architecture,
        "vocab_size": arrays.look("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in arrays,
        "attention_bias": "blk.0.attn_output.bias" in arrays,
        "mlp_bias": "blk.0.ffn_up.bias" in arrays,
        "rope_scaling": _rope_scaling(own, arrays),
    }
    for key in ("embedding_length", "block_count", "attention.head_count"):
        if metadata.require(prefix + key, int) <= 0:
            raise damaged(metadata.path, f"{prefix}{key} is not positive")
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    rotated = metadata.get(prefix + "rope.dimension_count", int)
    if type(config["head_dim"]) is int and config["head_dim"] > 0:
        config["partial_rotary_factor"] = 1 if rotated is None else rotated / config["head_dim"]
    # Our own writer refuses a model with a window, so its files have lost none.
    is_complete = "attention.sliding_window" in own or VERSION_KEY in metadata.values
    if not is_complete and (window := omitted_window(config, metadata.values)):
        config["sliding_window"] = window
    return config | ARCHITECTURES[architecture](FileFacts(architecture, own, config, arrays))


def _rope_scaling(own: Mapping[str, Any], arrays: ArrayCatalog) -> dict[str, Any] | None:
    scaling = _pick(own, _ROPE_KEYS | _YARN_KEYS)
    if "rope.scale_linear" in own:  # The oldest files' spelling.
        scaling.setdefault("factor", own["rope.scale_linear"])
    if scaling.get("rope_type") == "none" or scaling.get("factor") in (None, 0):
        scaling = {}
    else:
        scaling.setdefault("rope_type", "linear")
    if ROPE_DIVISORS in arrays:
        scaling["divisors"] = arrays.take_numbers(ROPE_DIVISORS)
    return scaling or None


def read_generation_config(metadata: Metadata) -> dict[str, Any]:
    if (text := metadata.get(GENERATION_KEY, str)) is None:
        # Undoes the widening of float32, so that 0.7 is the number that a request would give.
        found = _pick(metadata.values, _SAMPLING_KEYS)
        return {name: float(f"{v:.7g}") if type(v) is float else v for name, v in found.items()}
    try:
        return dict(json.loads(text))
    except (TypeError, ValueError, RecursionError):
        raise damaged(metadata.path, f"{GENERATION_KEY} is no JSON object") from None


def write_settings(
    config: Mapping[str, Any], generation_config: Mapping[str, Any]
) -> dict[str, Any]:
    """The metadata for a config that has every value, with its floats as floats."""
    own = {key: config[name] for name, key in _MODEL_KEYS.items()}
    own |= dict.fromkeys(("attention.value_length", "rope.dimension_count"), config["head_dim"])
    own["vocab_size"] = config["vocab_size"]
    own |= {_ROPE_KEYS[name]: value for name, value in config["rope_scaling"].items()}
    architecture = config["model_type"]
    metadata = {f"{architecture}.{key}": value for key, value in own.items()}
    for name, key in _SAMPLING_KEYS.items():
        if (value := generation_config.get(name)) is not None and value >= 0:
            metadata[key] = int(value) if name in ("top_k", "repeat_last_n") else float(value)
    return metadata | {GENERATION_KEY: json.dumps(generation_config)}


def _pick(values: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    return {name: values[key] for name, key in keys.items() if key in values}
