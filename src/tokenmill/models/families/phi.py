"""Phi-1.5 and Phi-2, and Phi-3 with its successors."""

from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, Shape

_SECOND_NAMES = {
    "model.norm": "model.final_layernorm",
    "o_proj": "dense",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "up_proj": "fc1",
    "down_proj": "fc2",
}


def plan_second(config: Config) -> ModelPlan:
    config = config.with_aliases(rms_norm_eps="layer_norm_eps")
    config = config.with_defaults(
        partial_rotary_factor=0.5, hidden_act="gelu_new", rms_norm_eps=1e-5
    )
    options = DecoderOptions(
        layer_norm=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        head_bias=True,
        gated=False,
        norms_heads=config.flag("qk_layernorm", False),
        parallel="shared norm",
        naming=Naming(_SECOND_NAMES),
    )
    return Decoder(config, options).plan()


def plan_third(config: Config) -> ModelPlan:
    halves = dict.fromkeys(("gate_proj", "up_proj"), config.size("intermediate_size"))
    naming = Naming(fusions=fused("qkv_proj", Shape.of(config).qkv) | fused("gate_up_proj", halves))
    return Decoder(
        config.with_defaults(rms_norm_eps=1e-5), DecoderOptions(slides=(True,), naming=naming)
    ).plan()
