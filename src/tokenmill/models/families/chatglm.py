"""ChatGLM3, which is GLM-4-9B under other names. Both have this architecture in GGUF."""

from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming, fused
from tokenmill.models.config import Config
from tokenmill.models.families.glm import Glm
from tokenmill.models.family import Family

_NAMES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings",
    "model.layers": "transformer.encoder.layers",
    "model.norm": "transformer.encoder.final_layernorm",
    "lm_head": "transformer.output_layer",
    "self_attn": "self_attention",
    "o_proj": "dense",
    "down_proj": "dense_4h_to_h",
}


class ChatGlm(Glm):
    def read_config(self, config: Config) -> Config:
        config.refuse("apply_residual_connection_post_layernorm", unless=False)
        config.refuse("rmsnorm", unless=True)
        # The first only chooses a precision, and the second divides what it later multiplies.
        config.ignore("original_rope", "apply_query_key_layer_scaling")
        config.refuse("quantization_bit", unless=0)
        config = config.with_aliases(
            num_hidden_layers="num_layers",
            intermediate_size="ffn_hidden_size",
            head_dim="kv_channels",
            rms_norm_eps="layernorm_epsilon",
            max_position_embeddings="seq_length",
            attention_bias="add_qkv_bias",
        ).with_values(vocab_size=config.values.get("padded_vocab_size"))
        if config.flag("multi_query_attention", False):
            config = config.with_aliases(num_key_value_heads="multi_query_group_num")
        config = config.with_defaults(rope_theta=10_000 * config.number("rope_ratio", 1))
        return super().read_config(config)

    def naming(self) -> Naming:
        fusions = fused("query_key_value", self.shape.qkv)
        fusions |= fused("dense_h_to_4h", self.gate_up_widths)
        return Naming(_NAMES, fusions, ignored=(r"rotary_pos_emb\.inv_freq$",))


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    return {"model_type": "glm", "attention_bias": header.has_qkv_bias}


FAMILY = Family(ChatGlm, model_types=("chatglm",), gguf=GgufLayout("chatglm", config=_from_gguf))
