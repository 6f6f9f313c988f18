"""Qwen3-MoE and Qwen3-Coder: Qwen2-MoE with Qwen3's attention, and no shared expert."""

from dataclasses import replace

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions
from tokenmill.models.families.qwen2_moe import Qwen2Moe
from tokenmill.models.family import Family


class Qwen3Moe(Qwen2Moe):
    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("attention_bias", False)
        options = super().read_options(config)
        return replace(options, qkv_bias=has_bias, output_bias=has_bias, qk_norm=True)

    def is_sliding(self, index: int, max_window_layers: int) -> bool:
        return True


FAMILY = Family(
    Qwen3Moe,
    model_types=("qwen3_moe",),
    gguf=GgufLayout("qwen3moe", config=lambda header, _: {"norm_topk_prob": True}),
    converts_to="qwen3moe",
)
