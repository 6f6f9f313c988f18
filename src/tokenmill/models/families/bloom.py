"""BLOOM (arXiv:2211.05100), which has ALiBi for positions and a norm after its embedding."""

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family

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


class Bloom(Decoder):
    def read_config(self, config: Config) -> Config:
        config.refuse("apply_residual_connection_post_layernorm", unless=False)
        config = config.with_aliases(
            hidden_size="n_embed",
            num_hidden_layers="n_layer",
            num_attention_heads="n_head",
            rms_norm_eps="layer_norm_epsilon",
            max_position_embeddings="seq_length",
        )
        return config.with_defaults(
            intermediate_size=4 * config.size("hidden_size"),
            hidden_act="gelu_new",
            rms_norm_eps=1e-5,
            max_position_embeddings=2048,
            tie_word_embeddings=True,
        )

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(
            layer_norm=True,
            qkv_bias=True,
            output_bias=True,
            mlp_bias=True,
            gated_mlp=False,
            positions="alibi",
        )

    def naming(self) -> Naming:
        fusions = fused("query_key_value", self.shape.qkv, self.shape.heads)
        return Naming(_NAMES, fusions, aliases={r"^transformer\.": ""})

    def embed(self) -> Value:
        return self.norm(super().embed(), "model.embed_norm")


FAMILY = Family(
    Bloom,
    model_types=("bloom",),
    gguf=GgufLayout("bloom", tensors={"model.embed_norm": "token_embd_norm"}),
)
