"""BLOOM, which has ALiBi in place of positions."""

from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.ops import Value
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, Shape

_NAMES = {
    "model.embed_tokens": "word_embeddings",
    "model.embed_norm": "word_embeddings_layernorm",
    "model.layers": "h",
    "model.norm": "ln_f",
    "self_attn": "self_attention",
    "o_proj": "dense",
    "up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}


class _Bloom(Decoder):
    def embed(self) -> Value:
        return self.norm(super().embed(), "model.embed_norm")


def plan(config: Config) -> ModelPlan:
    config.refuse("apply_residual_connection_post_layernorm", unless=False)
    config = config.with_aliases(
        hidden_size="n_embed",
        num_hidden_layers="n_layer",
        num_attention_heads="n_head",
        rms_norm_eps="layer_norm_epsilon",
        max_position_embeddings="seq_length",
    )
    shape = Shape.of(config)
    config = config.with_defaults(
        intermediate_size=4 * shape.hidden,
        hidden_act="gelu_new",
        rms_norm_eps=1e-5,
        max_position_embeddings=2048,
        tie_word_embeddings=True,
    )
    naming = Naming(
        _NAMES, fused("query_key_value", shape.qkv, shape.heads), {r"^transformer\.": ""}
    )
    options = DecoderOptions(
        layer_norm=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        gated=False,
        positions="alibi",
        naming=naming,
    )
    return _Bloom(config, options).plan()
