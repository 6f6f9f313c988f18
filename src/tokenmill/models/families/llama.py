"""Llama 2 and 3 (arXiv:2407.21783). Its GGUF architecture also holds Mistral and Mixtral."""

import re
from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family

# llama.cpp's converter leaves out the sliding window of Mistral 7B v0.1.
_FIRST_MISTRAL_WINDOW = 4096
_FIRST_MISTRAL_SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
}
# Later versions of Mistral dropped the window and raised this base, as Llama 3 did.
_FIRST_MISTRAL_ROPE_BASE = 10000
_FIRST_MISTRAL_NAME = r"(?i)mistral.{0,200}v0\.1(?![0-9])"
_NAME_KEYS = ("general.name", "general.base_model.0.name", "general.base_model.0.repo_url")


class Llama(Decoder):
    embedding_architecture = "LlamaModel"

    def read_config(self, config: Config) -> Config:
        return config.with_defaults(max_position_embeddings=2048)

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("attention_bias", False)
        return DecoderOptions(
            qkv_bias=has_bias, output_bias=has_bias, mlp_bias=config.flag("mlp_bias", False)
        )


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    if config.get("num_experts"):
        return {"model_type": "mixtral"}
    if config.get("sliding_window"):
        return {"model_type": "mistral"}
    if header.may_omit_window(_FIRST_MISTRAL_WINDOW) and _is_first_mistral(header, config):
        return {"model_type": "mistral", "sliding_window": _FIRST_MISTRAL_WINDOW}
    return {}


def _is_first_mistral(header: GgufHeader, config: Mapping[str, Any]) -> bool:
    """Fine-tunes have names of their own, but keep the shape and the rotary base."""
    base = config.get("rope_theta", _FIRST_MISTRAL_ROPE_BASE)
    if config["rope_scaling"] or base != _FIRST_MISTRAL_ROPE_BASE:
        return False
    has_shape = all(config.get(key) == size for key, size in _FIRST_MISTRAL_SHAPE.items())
    names = (str(header.metadata.get(key)) for key in _NAME_KEYS)
    return has_shape or any(re.search(_FIRST_MISTRAL_NAME, name) for name in names)


FAMILY = Family(
    Llama,
    model_types=("llama",),
    gguf=GgufLayout("llama", config=_from_gguf, permutes_qk=True, reads_rope_freqs=True),
    converts_to="llama",
)
