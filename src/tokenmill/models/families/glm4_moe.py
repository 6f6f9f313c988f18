"""GLM-4.5 to 4.7 (arXiv:2508.06471): grouped queries with partial RoPE, and V3's experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.contracts.layouts import GgufHeader
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions
from tokenmill.models.deepseek_moe import GGUF, SIGMOID_ROUTING, DeepseekMoe, experts_from_gguf
from tokenmill.models.family import Family

_DEFAULTS = SIGMOID_ROUTING | {
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
}


class Glm4Moe(DeepseekMoe):
    runs_mtp = True

    def read_config(self, config: Config) -> Config:
        return super().read_config(config).with_defaults(**_DEFAULTS)

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(
            qkv_bias=config.flag("attention_bias", False), qk_norm=config.flag("use_qk_norm", False)
        )


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    return experts_from_gguf(header, config) | {
        "attention_bias": header.has_qkv_bias,
        "use_qk_norm": header.has_in_layer("attn_q_norm.weight"),
    }


FAMILY = Family(
    Glm4Moe,
    model_types=("glm4_moe",),
    gguf=replace(
        GGUF,
        architecture="glm4moe",
        config=_from_gguf,
        tensors={**GGUF.tensors, "post_attention_layernorm": "post_attention_norm"},
    ),
)
