"""Models with recurrent layers: Gated DeltaNet, Mamba-2, short convolutions and RWKV."""

import re
from dataclasses import dataclass

import torch
import transformers

from tests.support import plain_models as plain
from tests.support.checkpoints import edit_tensors
from tests.support.plain_rwkv7 import rwkv7
from tests.support.tiny_models import EXPERTS, GROUPED, SLIDING, TEXT, Known, Published

# Qwen stores these gains less one.
_ADDS_ONE = r"(layernorm|model\.norm|[qk]_norm)\.weight"


@dataclass(frozen=True)
class Hybrid(Known):
    has_mtp: bool = False
    """Whether it has a layer that predicts further tokens, as Qwen's published models do."""

    def make(self, folder, **saving):
        def edit(tensors):
            for name, tensor in tensors.items():
                if name.endswith(("conv1d.weight", "conv.conv.weight", "A_log", "dt_bias", ".D")):
                    tensor *= 5  # Otherwise the state adds little, and all heads decay alike.
                elif name.endswith(("correction_bias", "expert_bias")):
                    tensor.normal_(0, 0.2)
                elif "qwen" in self.model_type and re.search(_ADDS_ONE, name):
                    tensor -= 1
            if self.has_mtp:
                _add_mtp(tensors)

        edit_tensors(super().make(folder, **saving), edit)
        return folder

    @property
    def auto_class(self):
        has_tower = "vision_config" in self.settings
        return transformers.AutoModelForImageTextToText if has_tower else super().auto_class


def _add_mtp(tensors):
    """Its layer has the shapes of layer 1, which has attention. Gains are stored less one."""
    shapes = {
        "layers.0." + name.partition(".layers.1.")[2]: tensor.shape
        for name, tensor in tensors.items()
        if ".layers.1." in name
    }
    shapes["fc.weight"] = (96, 192)
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        shapes[f"{name}.weight"] = (96,)
    tensors |= {f"mtp.{name}": torch.randn(shape) / 10 for name, shape in shapes.items()}


_SHARED = {"shared_expert_intermediate_size": 56}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
}
# With three value heads for each key head, GGUF's order of them is not its own inverse.
_WIDE_DELTA = _DELTA | {"linear_num_value_heads": 6, "linear_value_head_dim": 32}
_WITH_MTP = {"mtp_num_hidden_layers": 1}
_SECTIONS = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
_PUBLISHED_QWEN = _WIDE_DELTA | _WITH_MTP | {"attn_output_gate": True, "output_gate_type": "swish"}
_PUBLISHED_QWEN |= {"rope_parameters": _SECTIONS | {"rope_type": "default", "rope_theta": 1e7}}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 96, "num_position_embeddings": 4, "patch_size": 2}

_MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.3}
_MULTIPLIERS |= {"residual_multiplier": 0.6, "logits_scaling": 2.0}
_GRANITE = GROUPED | _MULTIPLIERS | {"shared_intermediate_size": 56, "num_local_experts": 5}
_GRANITE |= {"mamba_n_heads": 6, "mamba_d_state": 20, "mamba_d_conv": 3, "mamba_chunk_size": 16}
_MIXED = {"layer_types": ["mamba", "attention"]}
_NO_MAMBA = {"layer_types": ["attention"] * 2}
_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
_ROPE = {"position_embedding_type": "rope"}

_NEMOTRON = GROUPED | {"head_dim": 40, "mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 2}
_NEMOTRON |= {"ssm_state_size": 20, "chunk_size": 16, "layer_norm_epsilon": 1e-3}
_NEMOTRON_MOE = _NEMOTRON | {
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 6,
    "moe_intermediate_size": 48,
    "moe_shared_expert_intermediate_size": 56,
    "routed_scaling_factor": 2.5,
}


def _as_letters(pattern):
    """The published configs spell the layers so."""
    letters = {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    return letters | {"layers_block_type": None}


_LFM = {"layer_types": ["conv", "full_attention"], "conv_L_cache": 4, "norm_eps": 1e-3}
_LFM2 = GROUPED | _LFM | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.5}
_LFM3 = SLIDING | _LFM | {"head_dim": 40, "num_hidden_layers": 3}
_LFM3 |= {"layer_types": ["conv", "sliding_attention", "full_attention"]}
_PLAIN_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1},
}
_HALF_ROPE = {"rope_type": "proportional", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
_LFM3 |= {"rope_parameters": _PLAIN_ROPES | {"full_attention": _HALF_ROPE}}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_SIGLIP |= {"num_attention_heads": 2, "num_patches": 4, "patch_size": 2}

RWKV6_FOR_GGUF = {"architectures": ["Rwkv6ForCausalLM"], "layer_norm_epsilon": 1e-5}
RWKV6_FOR_GGUF |= {"rescale_every": 1}
RWKV7 = TEXT | {"architectures": ["RWKV7ForCausalLM"], "head_dim": 24, "norm_eps": 1e-5}
RWKV7 |= {"decay_low_rank_dim": 8, "a_low_rank_dim": 12, "v_low_rank_dim": 16}
RWKV7 |= {"gate_low_rank_dim": 20}

ENTRIES = {
    "qwen3_next": Hybrid("qwen3_next", EXPERTS | _SHARED | _DELTA | {"mlp_only_layers": [1]}),
    "qwen3_next as published": Hybrid(
        "qwen3_next", EXPERTS | _SHARED | _WIDE_DELTA, gguf={}, has_mtp=True, full_size=True
    ),
    "qwen3_5": Hybrid(
        "qwen3_5_text",
        GROUPED | _DELTA,
        gguf=_WITH_MTP,
        ablations={"output gate": {"output_gate_type": "sigmoid"}},
        full_size=True,
    ),
    "qwen3_5_moe": Hybrid("qwen3_5_moe_text", EXPERTS | _SHARED | _DELTA, full_size=True),
    "qwen3_5 as published": Hybrid(
        "qwen3_5",
        {"text_config": GROUPED | _PUBLISHED_QWEN, "vision_config": _QWEN_TOWER},
        gguf={},
        has_mtp=True,
    ),
    "qwen3_5_moe as published": Hybrid(
        "qwen3_5_moe",
        {"text_config": EXPERTS | _SHARED | _PUBLISHED_QWEN, "vision_config": _QWEN_TOWER},
        gguf={},
        has_mtp=True,
    ),
    "granitemoehybrid": Hybrid(
        "granitemoehybrid",
        _GRANITE | _MIXED | {"position_embedding_type": "nope"},
        gguf=_MIXED,
        ablations={"attention without positions": _ROPE},
        full_size=True,
    ),
    "granitemoehybrid without experts": Hybrid(
        "granitemoehybrid",
        _GRANITE | _MIXED | _NO_EXPERTS | {"mamba_n_groups": 2, "mamba_proj_bias": True},
        gguf=_MIXED,
    ),
    "granitemoehybrid without mamba": Hybrid(
        "granitemoehybrid", _GRANITE | _NO_MAMBA | _NO_EXPERTS | _ROPE, gguf=_NO_MAMBA
    ),
    "nemotron_h": Hybrid(
        "nemotron_h",
        _NEMOTRON | {"hybrid_override_pattern": "*-M", "use_conv_bias": False},
        gguf=_as_letters("*-M") | {"num_experts_per_tok": None, "n_routed_experts": None},
        ablations={"squared ReLU": {"mlp_hidden_act": "relu"}},
    ),
    "nemotron_h_moe": Hybrid(
        "nemotron_h",
        _NEMOTRON_MOE | {"moe_latent_size": 64, "n_group": 2},
        gguf=_as_letters("ME*E"),
        ablations={
            "scale of the experts": {"routed_scaling_factor": 1.0},
            "normalized scores": {"norm_topk_prob": False},
            "groups of experts": {"n_group": 1},
        },
        full_size=True,
    ),
    "lfm2": Hybrid("lfm2", _LFM2, gguf={}, full_size=True),
    "lfm2_vl": Hybrid(
        "lfm2_vl",
        {"text_config": _LFM2 | {"conv_bias": True}, "vision_config": _SIGLIP},
    ),
    "lfm2_moe": Hybrid(
        "lfm2_moe",
        EXPERTS | _LFM | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
        gguf={"routed_scaling_factor": 1.0},
        ablations={
            "scale of the experts": {"routed_scaling_factor": 1.0},
            "normalized scores": {"norm_topk_prob": False},
        },
    ),
    "lfm3": Hybrid(
        "lfm3",
        _LFM3,
        gguf={},
        ablations={
            "window": {"sliding_window": 256},
            "proportional RoPE": {"rope_parameters": _PLAIN_ROPES},
        },
        full_size=True,
    ),
    "rwkv5": Published("rwkv5", plain.rwkv, TEXT | {"head_size": 24}),
    "rwkv6": Published("rwkv6", plain.rwkv, TEXT | {"head_size": 24}, gguf=RWKV6_FOR_GGUF),
    "rwkv7": Published("rwkv7", rwkv7, RWKV7, gguf={}),
}
