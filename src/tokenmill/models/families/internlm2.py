"""InternLM2: Llama under other names, with its queries, keys and values in one tensor."""

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.naming import Naming, fused
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family

_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "o_proj": "wo",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


class InternLm2(Decoder):
    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("bias", False)
        return DecoderOptions(qkv_bias=has_bias, output_bias=has_bias)

    def naming(self) -> Naming:
        return Naming(_NAMES, fused("wqkv", self.shape.qkv, self.shape.kv_heads))


FAMILY = Family(
    InternLm2,
    model_types=("internlm2",),
    gguf=GgufLayout(
        "internlm2", config=lambda header, _: {"bias": header.has_qkv_bias}, permutes_qk=True
    ),
)
