"""Qwen 1 (arXiv:2309.16609): Llama with biases on its queries, keys and values."""

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.naming import Naming, fused
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family

_NAMES = {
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


class Qwen(Decoder):
    def read_config(self, config: Config) -> Config:
        config.refuse("scale_attn_weights", unless=True)
        config.refuse("rotary_pct", unless=1)
        # Past seq_length the model rescales its positions by the length, so the window ends there.
        window = config.size("seq_length", config.values.get("max_position_embeddings"))
        return config.with_values(
            intermediate_size=config.size("intermediate_size") // 2, max_position_embeddings=window
        ).with_aliases(
            rms_norm_eps="layer_norm_epsilon", rope_theta="rotary_emb_base", head_dim="kv_channels"
        )

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(qkv_bias=True)

    def naming(self) -> Naming:
        return Naming(_NAMES, fused("c_attn", self.shape.qkv))


FAMILY = Family(Qwen, model_types=("qwen",), gguf=GgufLayout("qwen"))
