"""The families with recurrent layers: their published configs, and what they refuse."""

import json
import math
import shutil

import numpy as np
import pytest
import torch

from tests.support.checkpoints import edit_tensors
from tests.support.executors import load_executor, one_sequence, relative_error
from tokenmill import ModelLoadError
from tokenmill.ir.weights import unstacked
from tokenmill.models.family import plan_model

LFM2_350M = {
    "model_type": "lfm2",
    **dict.fromkeys(("hidden_size", "block_dim", "conv_dim", "conv_dim_out"), 1024),
    **dict.fromkeys(("block_mlp_init_scale", "block_out_init_scale"), 1.0),
    **dict.fromkeys(("block_use_swiglu", "block_use_xavier_init", "use_pos_enc"), True),
    **dict.fromkeys(("norm_eps", "block_norm_eps"), 1e-5),
    **dict.fromkeys(("num_attention_heads", "num_heads", "num_hidden_layers"), 16),
    "block_auto_adjust_ff_dim": True,
    "block_ff_dim": 6656,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
    "conv_L_cache": 3,
    "conv_bias": False,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "vocab_size": 65536,
}
NEMOTRON_3_NANO = {
    "model_type": "nemotron_h",
    **dict.fromkeys(("attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"), False),
    **dict.fromkeys(("norm_topk_prob", "rescale_prenorm_residual", "use_conv_bias"), True),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 1856),
    **dict.fromkeys(("layer_norm_epsilon", "norm_eps"), 1e-5),
    **dict.fromkeys(("n_group", "topk_group", "n_shared_experts", "partial_rotary_factor"), 1),
    **dict.fromkeys(("head_dim", "ssm_state_size", "n_routed_experts", "chunk_size"), 128),
    **dict.fromkeys(("mamba_head_dim", "mamba_num_heads"), 64),
    "conv_kernel": 4,
    "expand": 2,
    "hidden_size": 2688,
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "mamba_hidden_act": "silu",
    "max_position_embeddings": 262144,
    "mlp_hidden_act": "relu2",
    "moe_shared_expert_intermediate_size": 3712,
    "n_groups": 8,
    "num_attention_heads": 32,
    "num_experts_per_tok": 6,
    "num_hidden_layers": 52,
    "num_key_value_heads": 2,
    "rope_theta": 10000,
    "routed_scaling_factor": 2.5,
    "time_step_limit": [0.0, math.inf],
    "vocab_size": 131072,
}


def logits(folder):
    return load_executor(folder).forward(one_sequence(list(range(5, 65)))).copy()


@pytest.mark.parametrize(
    ("config", "published"),
    [(LFM2_350M, 354_483_968), (NEMOTRON_3_NANO, pytest.approx(31.6e9, 2e-3))],
)
def test_published_configs_give_the_published_sizes(config, published, caplog):
    specs = unstacked(plan_model(config).weights).values()
    assert sum(spec.rows * (spec.columns or 1) for spec in specs) == published
    assert not caplog.records


def test_a_huge_step_limit_stands_for_none():
    config = NEMOTRON_3_NANO | {"time_step_limit": [0.0, 1e308]}
    assert plan_model(config).programs == plan_model(NEMOTRON_3_NANO).programs


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("granitemoehybrid", {"time_step_limit": [0.0, 0.1]}, r"time_step_limit \[0.0, 0.1\]"),
        ("granitemoehybrid", {"layer_types": ["mamba"]}, "layer_types must have 2 entries"),
        ("granitemoehybrid", {"mamba_n_groups": 4}, "6 heads in 4 groups"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "'alibi' is not supported"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M?"}, "made of"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention"]}, "'sliding_attention' is not"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate False is not supported"),
        ("rwkv7", {"value_dim": 192}, "value_dim 192 is not supported"),
        ("rwkv7", {"attn": {"layers": [1]}}, "attn .* is not supported"),
    ],
)
def test_other_arithmetic_is_refused_by_name(family_folder, name, change, message):
    config = json.loads((family_folder(name) / "config.json").read_text())
    with pytest.raises(ModelLoadError, match=message):
        plan_model(config | change)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        *[("granitemoehybrid", end) for end in (".D", "A_log", "dt_bias", "conv1d.bias")],
        ("nemotron_h_moe", "e_score_correction_bias"),
        ("lfm2_moe", "expert_bias"),
        ("lfm3", "self_attn.gate_proj.weight"),
        *[("rwkv7", end) for end in ("r_k", "k_k", "k_a", "v_lora.lora.2.weight")],
    ],
)
def test_leaving_out_a_tensor_would_be_noticed(family_folder, tmp_path, name, ending):
    def clear(tensors):
        for own in [own for own in tensors if own.endswith(ending)]:
            tensors[own].zero_()

    without = shutil.copytree(family_folder(name), tmp_path / "model")
    edit_tensors(without, clear)
    assert relative_error(logits(without), logits(family_folder(name))) > 0.02


def test_the_first_rwkv7_checkpoints_stack_their_blends(family_folder, tmp_path):
    def stack(tensors):
        for module in (f"model.layers.{index}.attn" for index in range(2)):
            blends = [tensors.pop(f"{module}.x_{letter}")[0] for letter in "rwkvag"]
            tensors[f"{module}.x_x"] = torch.cat(blends)

    stacked = shutil.copytree(family_folder("rwkv7"), tmp_path / "model")
    edit_tensors(stacked, stack)
    np.testing.assert_array_equal(logits(stacked), logits(family_folder("rwkv7")))
