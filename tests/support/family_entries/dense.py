"""Gemma 4, Mistral 3, Olmo, Cohere, Muse Glimmer, Laguna, and older decoders that MLC LLM has."""

import json
import re
from dataclasses import dataclass, field

import torch
import transformers

from tests.support.checkpoints import VOCABULARY, edit_json, edit_tensors
from tests.support.tiny_models import EXPERTS, GROUPED, SLIDING, TEXT, TOKENS, Known


@dataclass(frozen=True)
class WithTowers(Known):
    """A multimodal checkpoint, whose oracle is given text alone."""

    @property
    def auto_class(self):
        return transformers.AutoModelForImageTextToText


@dataclass(frozen=True)
class Gemma4(Known):
    published_keys: dict = field(default_factory=dict)
    """What the configs on the hub have in place of transformers' `per_layer_config`."""

    def make(self, folder):
        def randomize_scales(tensors):
            for name, tensor in tensors.items():
                if name.endswith(("layer_scalar", "per_expert_scale")):
                    tensor.uniform_(0.5, 1.5)
                elif name.endswith("router.scale"):
                    tensor.normal_(10, 2)
                elif name.endswith("q_norm.weight"):  # These stand in for 1 / sqrt(head size).
                    tensor *= 0.25

        edit_tensors(super().make(folder), randomize_scales)
        if self.published_keys:
            config = json.loads((folder / "config.json").read_text())
            del config["text_config"]["per_layer_config"]
            edit_json(
                folder / "config.json", text_config=config["text_config"] | self.published_keys
            )
        return folder


@dataclass(frozen=True)
class Respelled(Known):
    """A family that computes what one of transformers' does, under other keys and tensor names."""

    twin: Known | None = None
    renames: dict = field(default_factory=dict)
    edit: object = None

    def make(self, folder):
        def respell(tensors):
            if self.edit:
                self.edit(tensors)
            for pattern, replacement in self.renames.items():
                for name in list(tensors):
                    tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)

        self.twin.make(folder / "twin")
        edit_tensors(self.twin.make(folder), respell)
        config = self.settings | {"model_type": self.model_type}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def oracle(self, folder):
        return self.twin.oracle(folder / "twin")


def _fuse_qkv(tensors):
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[name.replace("q_proj", "Wqkv")] = torch.cat(parts)


def _add_tower(tensors):
    tensors["model.vision_embed_tokens.glb_GN"] = torch.ones(1, 1, 8)


_SLIDES, _FULL = "sliding_attention", "full_attention"
_NO_WINDOW = {"sliding_window": 256}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2}

_GEMMA = SLIDING | {"head_dim": 24, "global_head_dim": 48, "layer_types": [_SLIDES, _FULL]}
GEMMA_E = _GEMMA | {
    "num_hidden_layers": 4,
    "layer_types": [_SLIDES, _FULL] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 4.0,
}
_GLOBAL_HEADS = {"global_head_dim": 48, "num_global_key_value_heads": 1}
GEMMA_LARGE = _GEMMA | _GLOBAL_HEADS | {"attention_k_eq_v": True}
_GEMMA_MOE = GEMMA_LARGE | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
_GEMMA_MOE |= {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 48}
_GEMMA_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8}
_WHOLE_HEADS = {
    _SLIDES: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "default", "rope_theta": 1e6},
}

_PLAIN = {"rope_type": "default", "rope_theta": 500.0}
_YARN = _PLAIN | {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16}
_MINISTRAL_ROPE = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
_MINISTRAL = GROUPED | {"head_dim": 40, "rope_parameters": _MINISTRAL_ROPE}
_PIXTRAL = _TOWER | {"model_type": "pixtral", "image_size": 28, "head_dim": 16}

_FOUR_LAYERS = SLIDING | {"num_hidden_layers": 4}
_MUSE = _FOUR_LAYERS | {"head_dim": 40, "qk_scale_factor": 1.6, "output_multiplier": 0.7}
_MUSE |= {"final_logit_softcapping": 3.0}

_LAGUNA = EXPERTS | {"head_dim": 32, "shared_expert_intermediate_size": 56}
_LAGUNA_ROPES = {
    _FULL: _YARN | {"partial_rotary_factor": 0.5},
    _SLIDES: _PLAIN | {"rope_theta": 2000.0, "partial_rotary_factor": 1.0},
}
_LAGUNA_XS = _LAGUNA | {
    "layer_types": [_FULL, _SLIDES],
    "sliding_window": 21,
    "num_attention_heads_per_layer": [4, 6],
    "moe_routed_scaling_factor": 2.5,
    "rope_parameters": _LAGUNA_ROPES,
}

_GPTJ = TOKENS | {"n_embd": 96, "n_layer": 2, "n_head": 4, "n_positions": 256, "rotary_dim": 12}
_PHI_NAMES = {
    r"^model\.embed_tokens": "transformer.embd.wte",
    r"^lm_head": "lm_head.linear",
    r"^model\.final_layernorm": "lm_head.ln",
    r"^model\.layers": "transformer.h",
    r"input_layernorm": "ln",
    r"self_attn\.dense": "mixer.out_proj",
    r"self_attn": "mixer",
}
_MINICPM = GROUPED | {"architectures": ["MiniCPMForCausalLM"], "rms_norm_eps": 1e-5}
_AS_GRANITE = GROUPED | {"rms_norm_eps": 1e-5, "tie_word_embeddings": True}
_AS_GRANITE |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.7 / 2**0.5}
_AS_GRANITE |= {"logits_scaling": 96 / 64, "attention_multiplier": 24**-0.5}

ENTRIES = {
    "gemma4": Gemma4(
        "gemma4_text",
        GEMMA_E,
        gguf={},
        ablations={
            "window": _NO_WINDOW,
            "proportional RoPE": {"rope_parameters": _WHOLE_HEADS},
            "soft cap": {"final_logit_softcapping": None},
        },
        full_size=True,
    ),
    "gemma4 moe": Gemma4(
        "gemma4",
        {"text_config": _GEMMA_MOE, "vision_config": _GEMMA_TOWER},
        gguf={},
        published_keys=_GLOBAL_HEADS,
    ),
    "gemma4 unified": Gemma4("gemma4_unified_text", GEMMA_LARGE, full_size=True),
    "gemma4 embedder": Gemma4("gemma4_text", GEMMA_E, ""),
    "ministral3": Known(
        "ministral3",
        _MINISTRAL,
        gguf={},
        ablations={
            "query scale": {"rope_parameters": _MINISTRAL_ROPE | {"llama_4_scaling_beta": 0}}
        },
        full_size=True,
    ),
    "mistral3": WithTowers(
        "mistral3",
        {
            "text_config": GROUPED | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _PIXTRAL,
            "tie_word_embeddings": False,
        },
        gguf={},
    ),
    "olmo3": Known(
        "olmo3",
        _FOUR_LAYERS | {"rope_parameters": {_FULL: _YARN, _SLIDES: _PLAIN}},
        gguf={},
        ablations={
            "window": _NO_WINDOW,
            "RoPE by layer": {"rope_parameters": {_FULL: _YARN, _SLIDES: _YARN}},
        },
        full_size=True,
    ),
    "olmo": Known(
        "olmo",
        GROUPED | {"clip_qkv": 1.0},
        gguf={},
        ablations={"clipping": {"clip_qkv": None}},
        full_size=True,
    ),
    "cohere": Known(
        "cohere",
        GROUPED | {"logit_scale": 0.5, "use_qk_norm": True},
        gguf={},
        ablations={"logit scale": {"logit_scale": 1.0}},
        full_size=True,
    ),
    "cohere2": Known(
        "cohere2",
        _FOUR_LAYERS | {"logit_scale": 0.5},
        gguf={"rotary_pct": 1.0},
        ablations={
            "window": _NO_WINDOW,
            "full layers without RoPE": {"layer_types": [_SLIDES] * 4},
        },
        full_size=True,
    ),
    "muse_glimmer": WithTowers(
        "muse_glimmer",
        {"text_config": _MUSE, "vision_config": _TOWER}
        | {"out_hidden_size": 128, "projector_hidden_size": 16},
        gguf={},
    ),
    "laguna": Known(
        "laguna",
        _LAGUNA_XS,
        gguf={},
        ablations={
            "window": _NO_WINDOW,
            "scale of the experts": {"moe_routed_scaling_factor": 1.0},
            "RoPE by layer": {"rope_parameters": _LAGUNA_ROPES | {_SLIDES: _LAGUNA_ROPES[_FULL]}},
        },
        full_size=True,
    ),
    "laguna gated by element": Known(
        "laguna",
        _LAGUNA | {"gating": "per-element", "moe_router_logit_softcapping": 0.5},
        ablations={"the router's soft cap": {"moe_router_logit_softcapping": 0.0}},
    ),
    "nemotron": Known("nemotron", GROUPED | {"head_dim": 40}, gguf={}),
    "gptj": Known("gptj", _GPTJ, ablations={"partial RoPE": {"rotary_dim": 24}}, full_size=True),
    "phi-msft": Respelled(
        "phi-msft",
        _GPTJ | {"pad_vocab_size_multiple": 1},
        twin=Known("phi", TEXT | {"intermediate_size": 384}),
        renames=_PHI_NAMES,
        edit=_fuse_qkv,
    ),
    "phi3_v": Respelled("phi3_v", SLIDING, twin=Known("phi3", SLIDING), edit=_add_tower),
    "minicpm": Respelled(
        "minicpm",
        _MINICPM | {"scale_emb": 3, "scale_depth": 0.7, "dim_model_base": 64},
        gguf={},
        ablations={
            "embedding scale": {"scale_emb": 1},
            "residual scale": {"scale_depth": 2**0.5},
            "logit scale": {"dim_model_base": 96},
        },
        twin=Known("granite", _AS_GRANITE),
    ),
    "minicpm moe": Respelled(
        "minicpm",
        _MINICPM
        | {"scale_emb": 1, "scale_depth": 2**0.5, "dim_model_base": 96, "rope_theta": 1e6}
        | {"num_experts": 5, "num_experts_per_tok": 2},
        twin=Known("mixtral", GROUPED | {"num_local_experts": 5, "tie_word_embeddings": True}),
        renames={"block_sparse_moe": "mlp"},
    ),
}
