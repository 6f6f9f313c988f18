"""Llama 2 and 3, and checkpoints of the same layout, such as SmolLM2."""

from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions


def plan(config: Config) -> ModelPlan:
    attention_bias = config.flag("attention_bias", False)
    options = DecoderOptions(
        default_context_window=2048,
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        mlp_bias=config.flag("mlp_bias", False),
    )
    return Decoder(config, options).plan()
