"""GLM-4, and ChatGLM3, which is the same model under other names."""

from tokenmill.ir.naming import Fusions, Naming, fused
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, Shape

_OUTPUT_NORMS = {
    "attention_output_norm": "post_self_attn_layernorm",
    "mlp_output_norm": "post_mlp_layernorm",
}
_CHAT_NAMES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings",
    "model.layers": "transformer.encoder.layers",
    "model.norm": "transformer.encoder.final_layernorm",
    "lm_head": "transformer.output_layer",
    "self_attn": "self_attention",
    "o_proj": "dense",
    "down_proj": "dense_4h_to_h",
}


def plan(config: Config) -> ModelPlan:
    return _plan(config, Naming(_OUTPUT_NORMS, _halves(config, "gate_up_proj")))


def plan_chat(config: Config) -> ModelPlan:
    config.refuse("apply_residual_connection_post_layernorm", unless=False)
    config.refuse("rmsnorm", unless=True)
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
    fusions = fused("query_key_value", Shape.of(config).qkv) | _halves(config, "dense_h_to_4h")
    return _plan(config, Naming(_CHAT_NAMES, fusions, ignored=(r"rotary_pos_emb\.inv_freq$",)))


def _halves(config: Config, stored: str) -> Fusions:
    return fused(stored, dict.fromkeys(("gate_proj", "up_proj"), config.size("intermediate_size")))


def _plan(config: Config, naming: Naming) -> ModelPlan:
    options = DecoderOptions(
        qkv_bias=config.flag("attention_bias", True),
        positions="neighbours",
        norms_outputs=config.values["model_type"] == "glm4",
        naming=naming,
    )
    return Decoder(config.with_defaults(partial_rotary_factor=0.5, head_dim=128), options).plan()
