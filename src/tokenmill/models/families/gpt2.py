"""GPT-2, which has learned positions, and stores its matrices as [inputs, outputs]."""

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.naming import Naming, fused
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family

GPT2_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "intermediate_size": "n_inner",
    "hidden_act": "activation_function",
    "rms_norm_eps": "layer_norm_epsilon",
}
"""From Llama's config keys to GPT-2's, which GPT-J took over."""
_NAMES = {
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
}


class Gpt2(Decoder):
    def read_config(self, config: Config) -> Config:
        config.refuse("scale_attn_by_inverse_layer_idx", unless=False)
        config.refuse("scale_attn_weights", unless=True)
        config = config.with_aliases(**GPT2_KEYS)
        return config.with_defaults(
            intermediate_size=4 * config.size("hidden_size"),
            hidden_act="gelu_new",
            rms_norm_eps=1e-5,
            tie_word_embeddings=True,
        )

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(
            layer_norm=True,
            qkv_bias=True,
            output_bias=True,
            mlp_bias=True,
            gated_mlp=False,
            positions="learned",
        )

    def naming(self) -> Naming:
        return Naming(
            _NAMES,
            fused("c_attn", self.shape.qkv),
            aliases={r"^transformer\.": ""},
            ignored=(r"\.attn\.(masked_)?bias$",),
            transposed=r"_proj\.weight",
        )


FAMILY = Family(Gpt2, model_types=("gpt2",), gguf=GgufLayout("gpt2"))
