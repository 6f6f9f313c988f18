"""Nemotron 3 with experts. Its folders are those of Nemotron-H, but GGUF tells the two apart."""

from dataclasses import replace

from tokenmill.models.families.nemotron_h import GGUF, NemotronH
from tokenmill.models.family import Family

_KEYS = {
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_latent_size": "moe_latent_size",
    "norm_topk_prob": "expert_weights_norm",
    "routed_scaling_factor": "expert_weights_scale",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
}
_TENSORS = {
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.fc1_latent_proj": "ffn_latent_down",
    "mlp.fc2_latent_proj": "ffn_latent_up",
}

FAMILY = Family(
    NemotronH,
    model_types=("nemotron_h",),
    gguf=replace(
        GGUF,
        architecture="nemotron_h_moe",
        keys={**GGUF.keys, **_KEYS},
        tensors={**GGUF.tensors, **_TENSORS},
        fixed_keys={"expert_gating_func": 2},  # Sigmoid.
        other_names=("nemotron_h_omni",),
    ),
)
