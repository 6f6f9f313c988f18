"""gpt-oss (arXiv:2508.10925): learned sinks, a window in every other layer, and clamped experts."""

from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout, GgufSources, GgufTensor
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.router import Router
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, read_sliding_layers
from tokenmill.models.family import Family
from tokenmill.models.layer_types import layer_types_from_gguf, periodic_pattern
from tokenmill.models.moe import ExpertOptions, read_top_k, routed_experts, router_logits

_SLIDING_PERIOD = 2
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
_OLLAMA_TENSORS = {
    "self_attn.sinks": "attn_sinks",
    "self_attn.o_proj.weight": "attn_out.weight",
    "self_attn.o_proj.bias": "attn_out.bias",
    "post_attention_layernorm.weight": "ffn_norm.weight",
}
_LLAMA_CPP_TENSORS = {
    "self_attn.sinks": "attn_sinks.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    "self_attn.o_proj.bias": "attn_output.bias",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
}


class GptOss(Decoder):
    def read_config(self, config: Config) -> Config:
        # The gate is always x * sigmoid(1.702 * x), which is quick GELU.
        config.refuse("swiglu_alpha", unless=1.702)
        if "rope_scaling" not in config and "rope_parameters" not in config:
            config = config.with_values(rope_scaling=_YARN)
        config = config.with_aliases(
            num_experts="num_local_experts", moe_intermediate_size="intermediate_size"
        )
        return config.with_defaults(
            head_dim=64,
            max_position_embeddings=131072,
            num_experts_per_tok=4,
            rms_norm_eps=1e-5,
            rope_theta=150000,
            sliding_window=128,
        )

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("attention_bias", True)
        pattern = periodic_pattern(self.shape.layers, _SLIDING_PERIOD)
        return DecoderOptions(
            qkv_bias=has_bias,
            output_bias=has_bias,
            sliding_layers=read_sliding_layers(config, pattern),
            sink_logits=True,
        )

    def naming(self) -> Naming:
        aliases = {
            r"\.mlp\.router\.": ".mlp.gate.",
            # Some fine-tuning tools save MXFP4 tensors with a doubled ending.
            r"_blocks(?=_(blocks|scales)$)": "",
        }
        return Naming(aliases=aliases, expert_stacks="transposed and interleaved")

    def mlp(self, x: Value, name: str, index: int) -> Value:
        logits = router_logits(self, x, name, has_bias=True)
        router = Router(logits, read_top_k(self), normalizes=True)
        limit = self.config.number("swiglu_limit", 7)
        options = ExpertOptions("quick_gelu", limit=limit, up_offset=1, has_bias=True)
        return routed_experts(self, x, name, router, options)


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    scaling = config["rope_scaling"]
    if scaling and "rope.scaling.type" not in header.metadata:  # Ollama leaves it out.
        scaling = scaling | {"rope_type": "yarn"}
    # Older files do not say that the model was trained without truncating YaRN's range.
    scaling = {"truncate": False} | scaling if scaling else {"rope_type": "default"}
    return {
        "rope_scaling": scaling,
        "attention_bias": header.has_qkv_bias,
        "layer_types": layer_types_from_gguf(header, config, _SLIDING_PERIOD),
    }


def _sources(config: Mapping[str, Any]) -> GgufSources:
    tables = (_LLAMA_CPP_TENSORS, _OLLAMA_TENSORS)
    return [{name: GgufTensor(stored) for name, stored in table.items()} for table in tables]


FAMILY = Family(
    GptOss,
    model_types=("gpt_oss",),
    gguf=GgufLayout("gpt-oss", config=_from_gguf, sources=_sources, other_names=("gptoss",)),
)
