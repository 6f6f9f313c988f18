"""GPT-J: attention and the MLP side by side, with interleaved RoPE on a part of each head."""

from tokenmill.ir.naming import Naming
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.families.gpt2 import GPT2_KEYS
from tokenmill.models.family import Family
from tokenmill.models.layers import head_size_of

_NAMES = {
    "model.embed_tokens": "transformer.wte",
    "model.layers": "transformer.h",
    "model.norm": "transformer.ln_f",
    "input_layernorm": "ln_1",
    "self_attn": "attn",
    "o_proj": "out_proj",
    "up_proj": "fc_in",
    "down_proj": "fc_out",
}


class GptJ(Decoder):
    def read_config(self, config: Config) -> Config:
        config.refuse("scale_attn_weights", unless=True)
        config.refuse("rotary", unless=True)
        return with_llama_keys(config)

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(
            layer_norm=True,
            mlp_bias=True,
            head_bias=True,
            gated_mlp=False,
            positions="interleaved rope",
            parallel_residual="shared norm",
        )

    def naming(self) -> Naming:
        return Naming(_NAMES, ignored=(r"\.attn\.(masked_)?bias$",))


def with_llama_keys(config: Config) -> Config:
    """For GPT-J's config, and that of the first Phi checkpoints, which took over its keys."""
    config = config.with_aliases(**GPT2_KEYS)
    hidden = config.size("hidden_size")
    head_size = head_size_of(config, hidden, config.size("num_attention_heads"))
    return config.with_defaults(
        intermediate_size=4 * hidden,
        max_position_embeddings=2048,
        hidden_act="gelu_new",
        rms_norm_eps=1e-5,
        partial_rotary_factor=config.size("rotary_dim") / head_size,
    )


FAMILY = Family(GptJ, model_types=("gptj",))
