"""GPT-NeoX: Pythia, RedPajama and Dolly."""

from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, Shape

_NAMES = {
    "model.embed_tokens": "gpt_neox.embed_in",
    "model.layers": "gpt_neox.layers",
    "model.norm": "gpt_neox.final_layer_norm",
    "self_attn": "attention",
    "o_proj": "dense",
    "up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}


def plan(config: Config) -> ModelPlan:
    config = config.with_aliases(
        partial_rotary_factor="rotary_pct",
        rope_theta="rotary_emb_base",
        rms_norm_eps="layer_norm_eps",
    ).with_defaults(partial_rotary_factor=0.25, hidden_act="gelu", rms_norm_eps=1e-5)
    shape, has_bias = Shape.of(config), config.flag("attention_bias", True)
    naming = Naming(
        _NAMES,
        fused("query_key_value", shape.qkv, shape.heads),
        aliases={r"^embed_out\.": "lm_head."},
        ignored=(r"\.attention\.(masked_)?bias$",),
    )
    options = DecoderOptions(
        layer_norm=True,
        qkv_bias=has_bias,
        output_bias=has_bias,
        mlp_bias=True,
        gated=False,
        parallel="own norms" if config.flag("use_parallel_residual", True) else None,
        naming=naming,
    )
    return Decoder(config, options).plan()
