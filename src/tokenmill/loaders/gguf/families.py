"""What each architecture of GGUF adds to the settings that all of them share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.loaders.arrays import ArrayCatalog

Settings = dict[str, Any]
# The 27B models scale their queries by the width of the model, which the files do not say.
_LAYERS_OF_GEMMA_27B = {"gemma2": 46, "gemma3": 62}


@dataclass(frozen=True)
class FileFacts:
    architecture: str
    own: Mapping[str, Any]
    """The architecture's metadata, without its prefix."""
    config: Mapping[str, Any]
    arrays: ArrayCatalog

    def has(self, tensor: str) -> bool:
        return f"blk.0.{tensor}" in self.arrays

    @property
    def has_qkv_bias(self) -> bool:
        return self.has("attn_q.bias") or self.has("attn_qkv.bias")


def _plain(facts: FileFacts) -> Settings:
    return {}


def _llama(facts: FileFacts) -> Settings:
    if facts.config.get("num_experts"):
        return {"model_type": "mixtral"}
    return {"model_type": "mistral"} if facts.config.get("sliding_window") else {}


def _gemma(facts: FileFacts) -> Settings:
    config, own = facts.config, facts.own
    is_largest = config["num_hidden_layers"] == _LAYERS_OF_GEMMA_27B[facts.architecture]
    width_of_head = config["hidden_size"] // config["num_attention_heads"]
    pattern = own.get("attention.sliding_window_pattern")
    settings = {
        "query_pre_attn_scalar": width_of_head if is_largest else config["head_dim"],
        "attn_logit_softcapping": own.get("attn_logit_softcapping") or None,
        "final_logit_softcapping": own.get("final_logit_softcapping") or None,
        "rope_local_base_freq": own.get("rope.freq_base_swa"),
    }
    if isinstance(pattern, list):
        kinds = ["sliding_attention" if slides else "full_attention" for slides in pattern]
        return settings | {"layer_types": kinds}
    if facts.architecture == "gemma3" and not config.get("sliding_window"):
        return settings | {"layer_types": ["full_attention"]}
    return settings | {"sliding_window_pattern": pattern}


def _phi3(facts: FileFacts) -> Settings:
    if "rope_factors_long.weight" not in facts.arrays:
        return {}
    scaling = {
        "rope_type": "longrope",
        "long_factor": facts.arrays.take_numbers("rope_factors_long.weight"),
        "short_factor": facts.arrays.take_numbers("rope_factors_short.weight"),
        "original_max_position_embeddings": facts.own.get("rope.scaling.original_context_length"),
        "attention_factor": facts.own.get("rope.scaling.attn_factor"),
    }
    return {"rope_scaling": scaling}


def _stablelm(facts: FileFacts) -> Settings:
    return {
        "use_qkv_bias": facts.has_qkv_bias,
        "qk_layernorm": facts.has("attn_q_norm.weight"),
        "use_parallel_residual": not facts.has("ffn_norm.weight"),
    }


def _glm(facts: FileFacts) -> Settings:
    return {
        "model_type": "glm4" if facts.architecture == "glm4" else "glm",
        "attention_bias": facts.has_qkv_bias,
    }


ARCHITECTURES: dict[str, Callable[[FileFacts], Settings]] = {
    **dict.fromkeys(("baichuan", "bloom", "gemma", "gpt2", "olmo2", "orion"), _plain),
    **dict.fromkeys(("qwen", "qwen2", "qwen3"), _plain),
    **dict.fromkeys(("chatglm", "glm4"), _glm),
    **dict.fromkeys(("gemma2", "gemma3"), _gemma),
    "gptneox": lambda facts: {
        "model_type": "gpt_neox",
        "use_parallel_residual": facts.own.get("use_parallel_residual"),
    },
    "internlm2": lambda facts: {"bias": facts.has_qkv_bias},
    "llama": _llama,
    "phi2": lambda facts: {"model_type": "phi"},
    "phi3": _phi3,
    "qwen2moe": lambda facts: {"model_type": "qwen2_moe"},
    "qwen3moe": lambda facts: {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "stablelm": _stablelm,
    "starcoder": lambda facts: {"model_type": "gpt_bigcode"},
    "starcoder2": lambda facts: {"use_bias": facts.has_qkv_bias},
}
