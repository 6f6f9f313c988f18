"""Families with several residual streams, and compressed or sparse attention."""

from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.family_entries.hybrid import Hybrid
from tests.support.tiny_models import EXPERTS, GROUPED, TOKENS, Known

FP4_LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]) / 16
_FP4_EXPONENT = 127 - 4


def nearest_fp4(weights):
    return (weights[..., None] - FP4_LEVELS).abs().argmin(dim=2)


@dataclass(frozen=True)
class DeepseekV4(Known):
    def make(self, folder):
        edit_tensors(super().make(folder), self._randomize_further)
        return folder

    def _randomize_further(self, tensors):
        """The routers' buffers start as zeros, and small scales or biases would hide faults."""
        for name, tensor in tensors.items():
            if name.endswith("tid2eid"):
                choices = torch.rand(len(tensor), self.settings["n_routed_experts"]).argsort()
                tensor.copy_(choices[:, : tensor.shape[1]])
            elif name.endswith(("gate.bias", "_scale", ".scale", "_base", "sink", "ape")):
                tensor.normal_(0, 0.5)

    def prepare_for_gguf(self, folder):
        """The converter takes only DeepSeek's own form, whose experts are MXFP4."""
        published = {}
        for name, tensor in load_file(folder / "model.safetensors").items():
            name = name.removeprefix("model.").replace("embed_tokens", "embed")
            name = name.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")
            if ".experts." in name:
                codes = nearest_fp4(tensor).to(torch.uint8)
                tensor = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
                exponents = torch.full((len(codes), codes.shape[1] // 32), _FP4_EXPONENT).byte()
                published[name.replace("weight", "scale")] = exponents.view(torch.float8_e8m0fnu)
            published[name] = tensor
        save_file(published, folder / "model.safetensors")
        edit_json(folder / "config.json", **self.gguf)


@dataclass(frozen=True)
class Qwen4(Hybrid):
    def make(self, folder):
        def center_gains(tensors):
            for name, tensor in tensors.items():
                if "hc_norm" in name or "ple.norm" in name:
                    tensor -= 1

        edit_tensors(super().make(folder), center_gains)
        return folder

    def prepare_for_gguf(self, folder):
        """The converter needs the published model's layer that predicts further tokens."""

        def add_mtp(tensors):
            for name in list(tensors):
                if ".layers.2." in name or "hyper_connection_mixer" in name:
                    own = name.replace("model.", "mtp.").replace(".layers.2.", ".layers.0.")
                    tensors[own] = tensors[name].clone()
            for name in ("fc_embedding", "fc_hidden"):
                tensors[f"mtp.{name}.weight"] = torch.ones(64, 64)

        edit_tensors(folder, add_mtp)
        super().prepare_for_gguf(folder)


_YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
_V4_LAYERS = ["compressed_sparse_attention", "sliding_attention", "heavily_compressed_attention"]
_V4 = TOKENS | {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "max_position_embeddings": 256,
    "rope_theta": 500,
    "compress_rope_theta": 2000,
    "rope_scaling": _YARN,
    "sliding_window": 21,
    "layer_types": _V4_LAYERS,
    "compress_rates": {_V4_LAYERS[0]: 4, _V4_LAYERS[2]: 24},
    "index_n_heads": 16,
    "index_head_dim": 16,
    "index_topk": 3,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 7,
    "hc_eps": 1e-3,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "num_hash_layers": 2,
    "routed_scaling_factor": 2.5,
    "swiglu_limit": 0.9,
}
_V4_AS_PUBLISHED = {
    "compress_ratios": [4, 0, 24, 0],
    "num_hash_layers": 2,
    "rope_scaling": _YARN,
    "expert_dtype": "fp4",
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    **dict.fromkeys(("layer_types", "mlp_layer_types", "rope_parameters", "partial_rotary_factor")),
}

_QWEN4_LAYERS = ["linear_attention", "linear_attention", "full_attention"]
_QWEN4_DENSE = GROUPED | {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "layer_types": _QWEN4_LAYERS,
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 12,
    "indexer_compress_ratio": 3,
}
_QWEN4 = EXPERTS | _QWEN4_DENSE
_QWEN4 |= {
    "shared_expert_intermediate_size": 32,
    "ple_layer_ids": [2],
    "ple_embed_dim": 128,
    "ple_conv_kernel_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 16,
    "split_ngram_parts": 7,
    "seed": 5,
    "eos_token_id": 40,
}

ENTRIES = {
    "deepseek_v4": DeepseekV4(
        "deepseek_v4",
        _V4,
        gguf=_V4_AS_PUBLISHED,
        ablations={
            "indexer": {"index_topk": 64},
            "window": {"sliding_window": 256},
            "sinkhorn": {"hc_sinkhorn_iters": 1},
            "clamp": {"swiglu_limit": 100},
            "scoring": {"scoring_func": "sigmoid"},
            "yarn": {"rope_parameters": None},
        },
        full_size=True,
    ),
    "qwen4_exp": Qwen4(
        "qwen4_exp_text",
        _QWEN4,
        gguf={"layer_types": _QWEN4_LAYERS},
        ablations={
            "indexer": {"indexer_budget": 255},
            "blocks": {"indexer_compress_ratio": 1},
            "separator": {"eos_token_id": 2},
            "gate": {"output_gate_type": "silu"},
        },
    ),
    "qwen4": Qwen4("qwen4_text", _QWEN4_DENSE | {"attention_bias": True}, full_size=True),
    "qwen4_moe": Qwen4("qwen4_moe_text", _QWEN4 | {"ple_layer_ids": [1, 2]}, full_size=True),
}
