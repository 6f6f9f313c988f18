"""Gemma 2 (arXiv:2408.00118): post-norms, soft caps, and a sliding window in every other layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions, read_sliding_layers
from tokenmill.models.families.gemma import Gemma
from tokenmill.models.family import Family
from tokenmill.models.layer_types import layer_types_of

SANDWICH_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_LAYERS_OF_27B = 46


class Gemma2(Gemma):
    def read_config(self, config: Config) -> Config:
        config.ignore("sliding_window_size")  # The first configs repeat the window.
        config = super().read_config(config.with_defaults(sliding_window=4096))
        activation = config.values.get("hidden_activation", "gelu_pytorch_tanh")
        return config.with_values(hidden_act=activation)

    def read_options(self, config: Config) -> DecoderOptions:
        return replace(
            super().read_options(config),
            post_norms=True,
            attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
            attention_softcap=config.optional_number("attn_logit_softcapping"),
            logit_softcap=config.optional_number("final_logit_softcapping"),
            sliding_layers=read_sliding_layers(config, (True, False)),
        )

    def naming(self) -> Naming:
        return replace(super().naming(), renames=SANDWICH_NORMS)


def attention_from_gguf(
    header: GgufHeader, config: Mapping[str, Any], layers_of_27b: int = _LAYERS_OF_27B
) -> dict[str, Any]:
    # The 27B model scales its queries by hidden size / heads, which the files do not say.
    is_27b = config["num_hidden_layers"] == layers_of_27b
    hidden_per_head = config["hidden_size"] // config["num_attention_heads"]
    metadata = header.metadata
    entries = {
        "query_pre_attn_scalar": hidden_per_head if is_27b else config["head_dim"],
        "attn_logit_softcapping": metadata.get("attn_logit_softcapping") or None,
        "final_logit_softcapping": metadata.get("final_logit_softcapping") or None,
        "rope_local_base_freq": metadata.get("rope.freq_base_swa"),
    }
    pattern = metadata.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        return entries | {"layer_types": layer_types_of(pattern)}
    return entries | {"sliding_window_pattern": pattern}


FAMILY = Family(
    Gemma2, model_types=("gemma2",), gguf=GgufLayout("gemma2", config=attention_from_gguf)
)
