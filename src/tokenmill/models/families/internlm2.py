"""InternLM2: Llama under other names."""

from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, Shape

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


def plan(config: Config) -> ModelPlan:
    shape, has_bias = Shape.of(config), config.flag("bias", False)
    naming = Naming(_NAMES, fused("wqkv", shape.qkv, shape.kv_heads))
    return Decoder(
        config, DecoderOptions(qkv_bias=has_bias, output_bias=has_bias, naming=naming)
    ).plan()
