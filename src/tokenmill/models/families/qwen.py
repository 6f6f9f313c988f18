"""Qwen 1, 2 and 3, dense or with experts."""

from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, Shape, sliding_layers
from tokenmill.models.experts import ExpertDecoder

_FIRST_NAMES = {
    "model.embed_tokens": "transformer.wte",
    "model.layers": "transformer.h",
    "model.norm": "transformer.ln_f",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn": "attn",
    "o_proj": "c_proj",
    "gate_proj": "w2",
    "up_proj": "w1",
    "down_proj": "c_proj",
}


def plan_first(config: Config) -> ModelPlan:
    # Past seq_length the model rescales its positions by the length, so the window ends there.
    config = config.with_values(
        intermediate_size=config.size("intermediate_size") // 2,
        max_position_embeddings=config.size(
            "seq_length", config.values.get("max_position_embeddings")
        ),
    ).with_aliases(
        rms_norm_eps="layer_norm_epsilon", rope_theta="rotary_emb_base", head_dim="kv_channels"
    )
    naming = Naming(_FIRST_NAMES, fused("c_attn", Shape.of(config).qkv))
    return Decoder(config, DecoderOptions(qkv_bias=True, naming=naming)).plan()


def plan_second(config: Config) -> ModelPlan:
    return _plan(
        config, DecoderOptions(qkv_bias=config.flag("qkv_bias", True), slides=_slides(config))
    )


def plan_third(config: Config) -> ModelPlan:
    has_bias = config.flag("attention_bias", False)
    options = DecoderOptions(
        qkv_bias=has_bias, output_bias=has_bias, norms_heads=True, slides=_slides(config)
    )
    return _plan(config if _has_experts(config) else config.with_defaults(head_dim=128), options)


def _plan(config: Config, options: DecoderOptions) -> ModelPlan:
    config = config.with_defaults(max_position_embeddings=32768).with_aliases(
        num_experts="num_local_experts"
    )
    return (ExpertDecoder if _has_experts(config) else Decoder)(config, options).plan()


def _has_experts(config: Config) -> bool:
    return str(config.values["model_type"]).endswith("moe")


def _slides(config: Config) -> tuple[bool, ...]:
    """The configs name a window that is nearly always switched off."""
    if not config.flag("use_sliding_window", False):
        return (False,)
    layers, edge = Shape.of(config).layers, config.values.get("max_window_layers", 28)
    if type(edge) is not int:
        raise config.error(f"max_window_layers must be a whole number, not {edge!r}")
    patterns = {
        "qwen2_moe": [index < edge and index % 2 == 0 for index in range(layers)],
        "qwen3_moe": [True],
    }
    usual = patterns.get(config.values["model_type"], [index >= edge for index in range(layers)])
    return sliding_layers(config, tuple(usual))
