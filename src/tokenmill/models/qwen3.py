"""Qwen3: Llama with a norm on each query and key head."""

from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, refuse_sliding_window


def plan(config: Config) -> ModelPlan:
    refuse_sliding_window(config)
    attention_bias = config.flag("attention_bias", False)
    options = DecoderOptions(
        default_context_window=32768,
        default_head_size=128,
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        head_norm=True,
    )
    return Decoder(config, options).plan()
