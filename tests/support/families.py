"""A tiny random checkpoint of every family, each with an oracle that others wrote or published."""

import json
import re
from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import processors

from tests.support import plain_models as plain
from tests.support.checkpoints import VOCABULARY
from tests.support.tokenizers import CHATML, byte_level

IMAGE = 400
PARTS_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
)
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = {
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 80,
}
TEXT = _TOKENS | _SIZES | {"max_position_embeddings": 256}


def randomize(name, tensor):
    """The usual start has zero biases, unit norms and flat attention, which would hide faults."""
    is_gain = re.search(r"norm|ln", name, re.IGNORECASE) and name.endswith("weight")
    is_unscaled_query = name.endswith("Attention.q.weight")  # T5 leaves the scaling to these.
    return tensor.normal_(1.0 if is_gain else 0.0, 0.03 if is_unscaled_query else 0.1)


def save_tokenizer(folder, has_images=False, is_framed=False):
    tokenizer = byte_level()
    if has_images:
        tokenizer.add_tokens([f"filler{n}" for n in range(IMAGE - tokenizer.get_vocab_size())])
        tokenizer.add_special_tokens(
            ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        )
    if is_framed:
        tokenizer.post_processor = processors.BertProcessing(("<|im_end|>", 2), ("<|im_start|>", 1))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "eos_token": "<|im_end|>",
        "chat_template": PARTS_TEMPLATE if has_images else CHATML,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@dataclass(frozen=True)
class Known:
    """A family that transformers has."""

    model_type: str
    settings: dict = field(default_factory=dict)
    kind: str = "CausalLM"

    def make(self, folder, **saving):
        torch.manual_seed(0)
        settings = json.loads(json.dumps(self.settings))
        config = transformers.AutoConfig.for_model(self.model_type, **settings)
        model = self.auto_class.from_config(config)
        for name, parameter in model.named_parameters():
            randomize(name, parameter.data)
        model.save_pretrained(folder, **saving)
        takes_images = self.model_type in _PROCESSORS
        save_tokenizer(folder, takes_images, is_framed=self.kind in ("", "SequenceClassification"))
        if takes_images:
            self.image_processor.save_pretrained(folder)
        return folder

    @property
    def auto_class(self):
        return getattr(transformers, f"AutoModelFor{self.kind}" if self.kind else "AutoModel")

    @property
    def image_processor(self):
        name, settings = _PROCESSORS[self.model_type]
        return getattr(transformers, name)(**settings)

    def load(self, folder):
        return self.auto_class.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )

    def oracle(self, folder):
        model = self.load(folder)
        return lambda tokens, **inputs: model(input_ids=torch.tensor([tokens]), **inputs).logits[0]


@dataclass(frozen=True)
class Published:
    """A family whose code comes with its checkpoints."""

    model_type: str
    equations: object
    settings: dict
    kind = "CausalLM"

    @property
    def config(self):
        return self.settings | {"model_type": self.model_type}

    def make(self, folder):
        torch.manual_seed(0)
        tensors = {}
        self.equations(
            lambda name, *shape: tensors.setdefault(name, randomize(name, torch.empty(shape))),
            [0],
            self.config,
        )
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config))
        save_tokenizer(folder)
        return folder

    def oracle(self, folder):
        tensors = load_file(folder / "model.safetensors")
        return lambda tokens: self.equations(
            lambda name, *shape: tensors[name], tokens, self.config
        )


_PROCESSORS = {
    "llava": ("CLIPImageProcessorPil", {"size": {"shortest_edge": 28}, "crop_size": 28}),
    "idefics3": (
        "Idefics3ImageProcessorPil",
        {"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 28}},
    ),
}
_GROUPED = TEXT | {"num_key_value_heads": 2}
_SLIDING = _GROUPED | {"sliding_window": 21}
_GEMMA = _SLIDING | {"head_dim": 40, "query_pre_attn_scalar": 40}
_GPT2 = _TOKENS | {"n_embd": 96, "n_layer": 2, "n_head": 4, "n_positions": 256}
_OPT = TEXT | {"ffn_dim": 80, "word_embed_proj_dim": 96}
_EXPERTS = _GROUPED | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_SHARED = {"shared_expert_intermediate_size": 56}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12}
_DELTA |= {
    "linear_value_head_dim": 20,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
}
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
_LLAVA = {"text_config": _GROUPED | {"model_type": "llama"}, "image_token_index": IMAGE}
_T5 = _TOKENS | {"d_model": 96, "d_kv": 20, "d_ff": 80, "num_layers": 2, "num_heads": 4}
_T5 |= {
    "decoder_start_token_id": 0,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
}
_BART = _TOKENS | {"d_model": 96, "max_position_embeddings": 256, "decoder_start_token_id": 2}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 80}
_ROBERTA = TEXT | {"pad_token_id": 3, "type_vocab_size": 1}
_DISTILLED = _TOKENS | {"dim": 96, "n_layers": 2, "n_heads": 4, "hidden_dim": 80}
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

FAMILIES = {
    "llama": Known("llama", _GROUPED | {"attention_bias": True, "mlp_bias": True}),
    "mistral": Known("mistral", _SLIDING),
    "gemma": Known("gemma", _GROUPED | {"head_dim": 40}),
    "gemma2": Known(
        "gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}
    ),
    "gemma3": Known(
        "gemma3_text", _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}
    ),
    "phi2": Known("phi", TEXT | {"intermediate_size": 384}),
    "phi3": Known("phi3", _SLIDING),
    "phi3 longrope": Known(
        "phi3", _GROUPED | {"original_max_position_embeddings": 128, "rope_parameters": _LONG_ROPE}
    ),
    "gpt2": Known("gpt2", _GPT2),
    "gpt_bigcode": Known("gpt_bigcode", _GPT2),
    "gpt_bigcode all heads": Known("gpt_bigcode", _GPT2 | {"multi_query": False}),
    "gpt_neox": Known("gpt_neox", TEXT),
    "gpt_neox sequential": Known("gpt_neox", TEXT | {"use_parallel_residual": False}),
    "opt": Known("opt", _OPT),
    "opt 350m": Known("opt", _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 40}),
    "bloom": Known("bloom", _TOKENS | {"hidden_size": 96, "n_layer": 2, "n_head": 6}),
    "starcoder2": Known("starcoder2", _SLIDING),
    "stablelm": Known("stablelm", _GROUPED | {"use_qkv_bias": True}),
    "stablelm 12b": Known(
        "stablelm", _GROUPED | {"qk_layernorm": True, "use_parallel_residual": True}
    ),
    "glm": Known("glm", _GROUPED | {"head_dim": 24}),
    "glm4": Known("glm4", _GROUPED | {"head_dim": 24}),
    "olmo2": Known("olmo2", _GROUPED),
    "qwen2": Known("qwen2", _SLIDING | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": Known("qwen3", _GROUPED | {"head_dim": 40}),
    "mixtral": Known("mixtral", _GROUPED | {"num_local_experts": 5}),
    "qwen2_moe": Known("qwen2_moe", _EXPERTS | _SHARED),
    "qwen3_moe": Known("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "qwen3_next": Known("qwen3_next", _EXPERTS | _SHARED | _DELTA | {"mlp_only_layers": [1]}),
    "qwen3_5": Known("qwen3_5_text", _GROUPED | _DELTA),
    "qwen3_5_moe": Known("qwen3_5_moe_text", _EXPERTS | _SHARED | _DELTA),
    "qwen": Published("qwen", plain.qwen, _QWEN),
    "baichuan": Published("baichuan", plain.near_llama, TEXT),
    "baichuan2": Published("baichuan", plain.near_llama, TEXT | {"vocab_size": 125_696}),
    "baichuan 13b": Published("baichuan", plain.near_llama, TEXT | {"num_hidden_layers": 40}),
    "internlm": Published("internlm", plain.near_llama, TEXT),
    "internlm2": Published("internlm2", plain.internlm2, _GROUPED),
    "orion": Published("orion", plain.near_llama, TEXT),
    "chatglm": Published("chatglm", plain.chatglm, _CHATGLM),
    "rwkv5": Published("rwkv5", plain.rwkv, TEXT | {"head_size": 24}),
    "rwkv6": Published("rwkv6", plain.rwkv, TEXT | {"head_size": 24}),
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
    "bert": Known("bert", TEXT, ""),
    "roberta": Known("roberta", _ROBERTA, ""),
    "distilbert": Known("distilbert", _DISTILLED, ""),
    "qwen3 embedder": Known("qwen3", _GROUPED | {"head_dim": 40}, ""),
    "bert classes": Known("bert", TEXT | {"num_labels": 3}, _CLASSES),
    "xlm-roberta classes": Known("xlm-roberta", _ROBERTA | {"num_labels": 3}, _CLASSES),
    "distilbert classes": Known("distilbert", _DISTILLED | {"num_labels": 3}, _CLASSES),
    "qwen2 classes": Known("qwen2", _GROUPED | {"num_labels": 3}, _CLASSES),
}
