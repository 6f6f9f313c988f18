"""gpt-oss and Llama 4."""

from tests.support.family_entries.dense import WithTowers
from tests.support.tiny_models import GROUPED, SLIDING, Known

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 32,
    "truncate": False,
}
_GPT_OSS = SLIDING | {"head_dim": 32, "intermediate_size": 64, "rope_parameters": _YARN}
_GPT_OSS |= {"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.5}

# Scout's scaling has no blend between the slowed frequencies and the others.
_SCOUT_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 16.0}
_SCOUT_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 1.0}
_SCOUT_ROPE |= {"original_max_position_embeddings": 32}
_LLAMA4 = GROUPED | {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "intermediate_size": 64,
    "intermediate_size_mlp": 96,
    "num_local_experts": 5,
    "interleave_moe_layer_step": 2,
    "rope_parameters": _SCOUT_ROPE,
}
_SHORT = {"attention_chunk_size": 21, "floor_scale": 9, "attn_scale": 0.7}
_TOWER = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "image_size": 28}
_TOWER |= {"num_attention_heads": 2, "projector_input_dim": 16, "projector_output_dim": 16}
_TOWER |= {"vision_output_dim": 16}
_MOBILE = {"num_hidden_layers": 2, "no_rope_layers": [1, 1], "moe_layers": []}
_MOBILE |= {"layer_types": ["full_attention"] * 2, "interleave_moe_layer_step": 0}

ENTRIES = {
    "gpt_oss": Known(
        "gpt_oss",
        _GPT_OSS,
        gguf={"swiglu_limit": 7.0},
        ablations={
            "clamp": {"swiglu_limit": 1000.0},
            "window": {"sliding_window": 256},
            "untruncated YaRN": {"rope_parameters": _YARN | {"truncate": True}},
        },
        full_size=True,
    ),
    "llama4_text": Known(
        "llama4_text",
        _LLAMA4 | _SHORT | {"num_experts_per_tok": 2},
        gguf={"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1},
        ablations={
            "chunks": {"attention_chunk_size": 256},
            "temperature": {"attn_temperature_tuning": False},
            "QK-norm": {"use_qk_norm": False},
            "layers without RoPE": {"no_rope_layers": [1] * 4},
        },
        full_size=True,
    ),
    "llama4": WithTowers("llama4", {"text_config": _LLAMA4, "vision_config": _TOWER}, gguf={}),
    "llama4 without experts": Known("llama4_text", _LLAMA4 | _MOBILE, gguf={}),
}
