"""Llama 2 and 3, and the families that differ from them by an option at most."""

from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, sliding_layers


def plan(config: Config) -> ModelPlan:
    has_bias = config.flag("attention_bias", False)
    options = DecoderOptions(
        qkv_bias=has_bias, output_bias=has_bias, mlp_bias=config.flag("mlp_bias", False)
    )
    return Decoder(config.with_defaults(max_position_embeddings=2048), options).plan()


def plan_mistral(config: Config) -> ModelPlan:
    options = DecoderOptions(slides=sliding_layers(config, (True,)))
    return Decoder(config.with_defaults(max_position_embeddings=131072), options).plan()


def plan_internlm(config: Config) -> ModelPlan:
    rotary = config.section("rotary")
    config = config.with_defaults(
        attention_bias=config.flag("bias", True), rope_theta=rotary.values.get("base")
    )
    return plan(config)


def plan_orion(config: Config) -> ModelPlan:
    return Decoder(
        config.with_defaults(max_position_embeddings=4096), DecoderOptions(layer_norm=True)
    ).plan()
