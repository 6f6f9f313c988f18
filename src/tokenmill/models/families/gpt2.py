"""GPT-2, and GPTBigCode (StarCoder), which shares one head of keys and values."""

from dataclasses import replace

from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, Shape

_NAMING = Naming(
    renames={
        "model.embed_tokens": "wte",
        "model.embed_positions": "wpe",
        "model.layers": "h",
        "model.norm": "ln_f",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "self_attn": "attn",
        "o_proj": "c_proj",
        "up_proj": "c_fc",
        "down_proj": "c_proj",
    },
    aliases={r"^transformer\.": ""},
    ignored=(r"\.attn\.(masked_)?bias$",),
)
_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "intermediate_size": "n_inner",
    "hidden_act": "activation_function",
    "rms_norm_eps": "layer_norm_epsilon",
}


def plan(config: Config) -> ModelPlan:
    config = config.with_aliases(**_KEYS)
    naming = replace(
        _NAMING, fusions=fused("c_attn", Shape.of(config).qkv), transposed=r"_proj\.weight"
    )
    return _plan(config, naming)


def plan_bigcode(config: Config) -> ModelPlan:
    config = config.with_aliases(**_KEYS)
    if config.flag("multi_query", True):
        config = config.with_defaults(num_key_value_heads=1)
    shape = Shape.of(config)
    return _plan(config, replace(_NAMING, fusions=fused("c_attn", shape.qkv, shape.kv_heads)))


def _plan(config: Config, naming: Naming) -> ModelPlan:
    config.refuse("scale_attn_by_inverse_layer_idx", unless=False)
    config.refuse("scale_attn_weights", unless=True)
    config = config.with_defaults(
        intermediate_size=4 * config.size("hidden_size"),
        hidden_act="gelu_new",
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
    )
    options = DecoderOptions(
        layer_norm=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        gated=False,
        positions="learned",
        naming=naming,
    )
    return Decoder(config, options).plan()
