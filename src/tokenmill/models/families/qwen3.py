"""Qwen3 (arXiv:2505.09388): Qwen2 with QK-norm in place of its biases."""

from dataclasses import replace

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions
from tokenmill.models.families.qwen2 import Qwen2
from tokenmill.models.family import Family


class Qwen3(Qwen2):
    embedding_architecture = "Qwen3Model"

    def read_config(self, config: Config) -> Config:
        return super().read_config(config.with_defaults(head_dim=128))

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("attention_bias", False)
        options = super().read_options(config)
        return replace(options, qkv_bias=has_bias, output_bias=has_bias, qk_norm=True)


FAMILY = Family(
    Qwen3,
    model_types=("qwen3",),
    gguf=GgufLayout("qwen3"),
    converts_to="qwen3",
)
