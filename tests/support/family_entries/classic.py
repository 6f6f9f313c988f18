"""Dense decoders and mixtures in Llama's manner, and the first encoders and vision models."""

from tests.support import plain_models as plain
from tests.support.checkpoints import VOCABULARY
from tests.support.tiny_models import (
    EXPERTS,
    GROUPED,
    IMAGE,
    SLIDING,
    TEXT,
    TOKENS,
    Known,
    Published,
)

_GEMMA = SLIDING | {"head_dim": 40, "query_pre_attn_scalar": 40}
_GPT2 = TOKENS | {"n_embd": 96, "n_layer": 2, "n_head": 4, "n_positions": 256}
_OPT = TEXT | {"ffn_dim": 80, "word_embed_proj_dim": 96}
_SHARED = {"shared_expert_intermediate_size": 56}
_LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + n / 8 for n in range(12)],
    "long_factor": [9.0] * 12,
}
_TOWER = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
_TOWER |= {"image_size": 28, "patch_size": 7}
_LLAVA = {"text_config": GROUPED | {"model_type": "llama"}, "image_token_index": IMAGE}
_T5 = TOKENS | {"d_model": 96, "d_kv": 20, "d_ff": 80, "num_layers": 2, "num_heads": 4}
_T5 |= {
    "decoder_start_token_id": 0,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
}
_BART = TOKENS | {"d_model": 96, "max_position_embeddings": 256, "decoder_start_token_id": 2}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 80}
_ROBERTA = TEXT | {"pad_token_id": 3, "type_vocab_size": 1}
_DISTILLED = TOKENS | {"dim": 96, "n_layers": 2, "n_heads": 4, "hidden_dim": 80}
_CHATGLM = {"hidden_size": 96, "num_layers": 2, "num_attention_heads": 4, "ffn_hidden_size": 80}
_CHATGLM |= {"padded_vocab_size": VOCABULARY, "kv_channels": 24, "seq_length": 256, "rope_ratio": 2}
_CHATGLM |= {
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "add_qkv_bias": True,
    "layernorm_epsilon": 1e-6,
}
_QWEN = TEXT | {"intermediate_size": 160, "seq_length": 256, "rotary_emb_base": 5000}
_CLASSES = "SequenceClassification"
_GRANITE = GROUPED | {"embedding_multiplier": 3.0, "attention_multiplier": 0.125}
_GRANITE |= {"residual_multiplier": 0.4, "logits_scaling": 2.0}
_NO_WINDOW = {"sliding_window": None}  # llama.cpp's converter would leave it out.


def _as_published(architecture, **more):
    """What real checkpoints have and llama.cpp's converter needs, where the tiny ones lack it."""
    return {"architectures": [architecture], "rms_norm_eps": 1e-6, **more}


ENTRIES = {
    "llama": Known("llama", GROUPED | {"attention_bias": True, "mlp_bias": True}, gguf={}),
    "mistral": Known("mistral", SLIDING, gguf=_NO_WINDOW),
    "gemma": Known("gemma", GROUPED | {"head_dim": 40}, gguf={}),
    "gemma2": Known(
        "gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}, gguf={}
    ),
    "gemma3": Known(
        "gemma3_text",
        _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
        gguf={"layer_types": None, "_sliding_window_pattern": None},
    ),
    "phi2": Known("phi", TEXT | {"intermediate_size": 384}, gguf={}),
    "phi3": Known("phi3", SLIDING, gguf={}),
    "phi3 longrope": Known(
        "phi3",
        GROUPED | {"original_max_position_embeddings": 128, "rope_parameters": _LONG_ROPE},
        gguf={},
    ),
    "gpt2": Known("gpt2", _GPT2, gguf={"n_ctx": 256}),
    "gpt_bigcode": Known("gpt_bigcode", _GPT2, gguf={}),
    "gpt_bigcode all heads": Known("gpt_bigcode", _GPT2 | {"multi_query": False}),
    "gpt_neox": Known("gpt_neox", TEXT, gguf={"rotary_pct": 0.25}),
    "gpt_neox sequential": Known(
        "gpt_neox", TEXT | {"use_parallel_residual": False}, gguf={"rotary_pct": 0.25}
    ),
    "opt": Known("opt", _OPT),
    "opt 350m": Known("opt", _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 40}),
    "bloom": Known("bloom", TOKENS | {"hidden_size": 96, "n_layer": 2, "n_head": 6}, gguf={}),
    "starcoder2": Known("starcoder2", SLIDING, gguf=_NO_WINDOW),
    "stablelm": Known("stablelm", GROUPED | {"use_qkv_bias": True}, gguf={}),
    "stablelm 12b": Known(
        "stablelm", GROUPED | {"qk_layernorm": True, "use_parallel_residual": True}, gguf={}
    ),
    "glm": Known("glm", GROUPED | {"head_dim": 24}, gguf={"layernorm_epsilon": 1.5625e-7}),
    "glm4": Known("glm4", GROUPED | {"head_dim": 24}, gguf={}),
    "olmo2": Known("olmo2", GROUPED, gguf={}),
    "qwen2": Known(
        "qwen2",
        SLIDING | {"use_sliding_window": True, "max_window_layers": 1},
        gguf=_NO_WINDOW | {"use_sliding_window": False, "layer_types": None},
    ),
    "qwen3": Known("qwen3", GROUPED | {"head_dim": 40}, gguf={}),
    "granite": Known("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}, gguf={}),
    "granitemoe": Known(
        "granitemoe",
        _GRANITE | {"num_local_experts": 5},
        gguf={},
        ablations={"multipliers": {"residual_multiplier": 1.0}},
    ),
    "smollm3": Known(
        "smollm3",
        GROUPED | {"num_hidden_layers": 4},
        gguf={},
        ablations={"layers without RoPE": {"no_rope_layers": [1] * 4}},
        full_size=True,
    ),
    "mixtral": Known("mixtral", GROUPED | {"num_local_experts": 5}, gguf={}),
    "qwen2_moe": Known("qwen2_moe", EXPERTS | _SHARED, gguf={}),
    "qwen3_moe": Known("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, gguf={}),
    "qwen": Published(
        "qwen", plain.qwen, _QWEN, gguf=_as_published("QWenLMHeadModel", layer_norm_epsilon=1e-6)
    ),
    "baichuan": Published(
        "baichuan", plain.near_llama, TEXT, gguf=_as_published("BaichuanForCausalLM")
    ),
    "baichuan2": Published("baichuan", plain.near_llama, TEXT | {"vocab_size": 125_696}),
    "baichuan 13b": Published(
        "baichuan",
        plain.near_llama,
        TEXT | {"num_hidden_layers": 40},
        gguf=_as_published("BaichuanForCausalLM"),
    ),
    "internlm": Published("internlm", plain.near_llama, TEXT),
    "internlm2": Published(
        "internlm2",
        plain.internlm2,
        GROUPED,
        gguf=_as_published("InternLM2ForCausalLM", rope_theta=1e4),
    ),
    "orion": Published("orion", plain.near_llama, TEXT, gguf=_as_published("OrionForCausalLM")),
    "chatglm": Published("chatglm", plain.chatglm, _CHATGLM, gguf=_as_published("ChatGLMModel")),
    "llava": Known(
        "llava",
        _LLAVA | {"vision_config": _TOWER | {"model_type": "clip_vision_model"}},
        "ImageTextToText",
    ),
    "llava siglip": Known(
        "llava",
        _LLAVA
        | {
            "vision_config": _TOWER | {"model_type": "siglip_vision_model"},
            "vision_feature_select_strategy": "full",
            "vision_feature_layer": -1,
        },
        "ImageTextToText",
    ),
    "idefics3": Known(
        "idefics3",
        {"text_config": _LLAVA["text_config"], "vision_config": _TOWER, "image_token_id": IMAGE},
        "ImageTextToText",
    ),
    "t5": Known("t5", _T5, "Seq2SeqLM"),
    "flan-t5": Known(
        "t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}, "Seq2SeqLM"
    ),
    "bart": Known("bart", _BART | {"scale_embedding": True}, "Seq2SeqLM"),
    "bert": Known("bert", TEXT, "", gguf={}),
    "roberta": Known("roberta", _ROBERTA, ""),
    "distilbert": Known("distilbert", _DISTILLED, ""),
    "qwen3 embedder": Known("qwen3", GROUPED | {"head_dim": 40}, ""),
    "bidirectional mistral": Known("mistral", SLIDING | {"is_causal": False}, ""),
    "bert classes": Known("bert", TEXT | {"num_labels": 3}, _CLASSES),
    "xlm-roberta classes": Known("xlm-roberta", _ROBERTA | {"num_labels": 3}, _CLASSES, gguf={}),
    "distilbert classes": Known("distilbert", _DISTILLED | {"num_labels": 3}, _CLASSES, gguf={}),
    "qwen2 classes": Known("qwen2", GROUPED | {"num_labels": 3}, _CLASSES),
}
