"""The sliding windows that llama.cpp's converter leaves out of its files."""

import re
from collections.abc import Mapping
from typing import Any

# Mistral 7B v0.1 and all three sizes of StarCoder2 were published with this one.
_WINDOW = 4096
_MISTRAL_7B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
}
# Later versions of Mistral dropped the window and raised this base, as Llama 3 did.
_FIRST_MISTRAL_ROPE_BASE = 10000
_FIRST_MISTRAL_NAME = re.compile(r"mistral.*v0\.1(?![0-9])", re.IGNORECASE)
_NAME_KEYS = ("general.name", "general.base_model.0.name", "general.base_model.0.repo_url")


def omitted_window(config: Mapping[str, Any], metadata: Mapping[str, Any]) -> int | None:
    context = config.get("max_position_embeddings")
    if isinstance(context, int) and context <= _WINDOW:
        return None
    is_starcoder2 = config["model_type"] == "starcoder2"
    return _WINDOW if is_starcoder2 or _is_first_mistral(config, metadata) else None


def _is_first_mistral(config: Mapping[str, Any], metadata: Mapping[str, Any]) -> bool:
    """Fine-tunes have names of their own, but keep the shape and the rotary base."""
    if config["model_type"] != "llama" or config.get("num_experts") or config["rope_scaling"]:
        return False
    if config.get("rope_theta", _FIRST_MISTRAL_ROPE_BASE) != _FIRST_MISTRAL_ROPE_BASE:
        return False
    has_shape = all(config.get(key) == size for key, size in _MISTRAL_7B.items())
    names = (str(metadata.get(key)) for key in _NAME_KEYS)
    return has_shape or any(map(_FIRST_MISTRAL_NAME.search, names))
