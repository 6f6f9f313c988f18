"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values."""

from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, refuse_sliding_window


def plan(config: Config) -> ModelPlan:
    refuse_sliding_window(config)
    return Decoder(config, DecoderOptions(default_context_window=32768, qkv_bias=True)).plan()
