"""DeepSeek, and the families that took its experts or its latent attention."""

import json
from dataclasses import dataclass

import torch

from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.family_entries.dense import WithTowers
from tests.support.plain_deepseek import deepseek
from tests.support.tiny_models import GROUPED, TEXT, Known, Published, randomize


@dataclass(frozen=True)
class Routed(Known):
    """As these are published: with a correction bias, and with a layer for MTP after the last."""

    def make(self, folder):
        def finish(tensors):
            for name, tensor in tensors.items():
                if name.endswith("e_score_correction_bias"):  # It is no parameter.
                    tensor.normal_(0, 0.2)
            if self.settings.get("num_nextn_predict_layers"):
                _add_mtp(tensors, self.settings["num_hidden_layers"])

        edit_tensors(super().make(folder), finish)
        return folder


def _add_mtp(tensors, layers):
    last, further = f"model.layers.{layers - 1}.", f"model.layers.{layers}."
    shapes = {n.removeprefix(last): own.shape for n, own in tensors.items() if n.startswith(last)}
    shapes["eh_proj.weight"] = (96, 192)
    shapes |= {f"{name}.weight": (96,) for name in ("enorm", "hnorm", "shared_head.norm")}
    for name, shape in shapes.items():
        tensors[further + name] = randomize(name, torch.empty(shape))
    tensors[f"{further}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{further}shared_head.head.weight"] = tensors["lm_head.weight"].clone()


class Kimi(Routed, WithTowers):
    def make(self, folder):
        text = json.loads((super().make(folder) / "config.json").read_text())["text_config"]
        edit_json(folder / "config.json", text_config=text | {"model_type": "kimi_k2"})
        return folder

    def prepare_for_gguf(self, folder):
        """The converter knows the published names, and transformers saves others."""

        def rename(tensors):
            for name in [name for name in tensors if name.startswith("language_model.")]:
                tensors[name.replace(".blocks.", ".layers.")] = tensors.pop(name)

        super().prepare_for_gguf(folder)
        edit_tensors(folder, rename)


def _yarn(**settings):
    trained = {"original_max_position_embeddings": 32, "rope_theta": 500.0}
    return {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | trained | settings}


_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
}
_GROUPS = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "routed_scaling_factor": 2.0}
_MTP = {"num_nextn_predict_layers": 1}
LATENT = (
    TEXT
    | _EXPERTS
    | {"num_key_value_heads": 4, "q_lora_rank": 40, "kv_lora_rank": 64}
    | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 12, "v_head_dim": 48}
)
_V3 = LATENT | _GROUPS | _yarn(mscale=1.0, mscale_all_dim=1.0)
# With few heads, many scores would tie at 0, and transformers leaves open which of those it takes.
_INDEXER = {"index_topk": 24, "index_n_heads": 16, "index_head_dim": 20}
_ROUTING_ABLATIONS = {
    "sigmoid": {"scoring_func": "softmax"},
    "groups": {"n_group": 1, "topk_group": 1},
    "normalized weights": {"norm_topk_prob": False},
    "scaled weights": {"routed_scaling_factor": 1.0},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "pos_emb_height": 2, "pos_emb_width": 2}

ENTRIES = {
    "deepseek": Published(
        "deepseek",
        deepseek,
        GROUPED | _EXPERTS,
        gguf={"architectures": ["DeepseekForCausalLM"], "rms_norm_eps": 1e-6},
        ablations={"weights as they are": {"norm_topk_prob": True}},
    ),
    "deepseek_v2": Known(
        "deepseek_v2",
        LATENT
        | _GROUPS
        | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0}
        | _yarn(mscale=0.707, mscale_all_dim=0.707),
        gguf={},
        ablations={"groups": {"topk_method": "greedy"}, "sharpened scores": _yarn()},
    ),
    "deepseek_v2 lite": Known("deepseek_v2", LATENT | {"q_lora_rank": None}, gguf={}),
    "deepseek_v2 biased": Known(
        "deepseek_v2",
        LATENT | {"attention_bias": True, "mlp_bias": True} | _yarn(mscale=2.0, mscale_all_dim=0.5),
        ablations={"mscale": _yarn(mscale=0.5, mscale_all_dim=0.5)},
    ),
    "deepseek_v3": Routed(
        "deepseek_v3",
        _V3 | _MTP,
        gguf={"scoring_func": "sigmoid"},
        ablations=_ROUTING_ABLATIONS | {"interleaved rope": {"rope_interleave": False}},
        full_size=True,
    ),
    "kimi_k25": Kimi(
        "kimi_k25",
        {"text_config": _V3 | {"rope_interleave": False}, "vision_config": _VISION}
        | {"projection_hidden_size": 16, "tie_word_embeddings": False},
    ),
    "kimi_k25 interleaved": Kimi(
        "kimi_k25",
        {"text_config": _V3, "vision_config": _VISION}
        | {"projection_hidden_size": 16, "tie_word_embeddings": False},
        gguf={"architectures": ["KimiK25ForConditionalGeneration"]},
    ),
    "glm4_moe_lite": Routed("glm4_moe_lite", LATENT | _MTP, gguf={}, full_size=True),
    "glm4_moe": Routed(
        "glm4_moe",
        GROUPED
        | _EXPERTS
        | _GROUPS
        | _MTP
        | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
        gguf={},
        ablations={"partial rope": {"rope_parameters": {"partial_rotary_factor": 1.0}}},
    ),
    "minimax_m2": Routed(
        "minimax_m2",
        GROUPED
        | {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 32, "rotary_dim": 16},
        gguf={"scoring_func": "sigmoid"},
        ablations={"partial rope": {"rope_parameters": {"partial_rotary_factor": 1.0}}},
        full_size=True,
    ),
    "deepseek_v32": Routed(
        "deepseek_v32",
        _V3 | _INDEXER | _MTP,
        gguf={"scoring_func": "sigmoid"},
        ablations={
            "sparse attention": {"index_topk": 256},
            "the indexer's rope": {"indexer_rope_interleave": True},
        },
        full_size=True,
    ),
    "glm_moe_dsa": Routed(
        "glm_moe_dsa",
        LATENT | _INDEXER | {"num_hidden_layers": 3, "index_topk_pattern": "FSF"},
        gguf={},
        ablations={"the indexer's rope": {"indexer_rope_interleave": False}},
        full_size=True,
    ),
}
