"""DeepSeekMoE (arXiv:2401.06066): routed experts beside shared ones, after some dense layers.

DeepSeek's later models and GLM's share this block, its keys in config.json, and its GGUF form.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.router import Router
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.moe import read_top_k, routed_experts, router_logits

# DeepSeek-V3's router (arXiv:2412.19437), which the configs of later models often omit.
SIGMOID_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}
GGUF_SCORING = {1: "softmax", 2: "sigmoid"}
"""By the value of the key `expert_gating_func`."""
GGUF_ROUTER_BIAS = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}


def read_amount(config: Config, key: str, default: int = 0) -> int:
    """A whole number that may be 0."""
    return 0 if config.values.get(key, default) == 0 else config.size(key, default)


class DeepseekMoe(Decoder):
    def read_config(self, config: Config) -> Config:
        # Only layers with experts read these, and a model may have none.
        config.ignore("scoring_func", "topk_method", "topk_group")
        config.ignore("norm_topk_prob", "routed_scaling_factor")
        config = config.with_aliases(num_experts="num_local_experts")
        return config.with_values(num_experts=config.values.get("n_routed_experts"))

    def naming(self) -> Naming:
        """The layers after the last one predict further tokens (MTP), and have their own plan."""
        config = self.config.with_aliases(num_nextn_predict_layers="num_mtp_layers")
        first = self.shape.layers
        further = min(read_amount(config, "num_nextn_predict_layers", 1), first)
        layers = range(first, first + further)
        return Naming(ignored=tuple(rf"^model\.layers\.{index}\." for index in layers))

    def mlp(self, x: Value, name: str, index: int) -> Value:
        if not self._has_experts[index]:
            return super().mlp(x, name, index)
        routed = routed_experts(self, x, name, self._router(x, name))
        if (count := read_amount(self.config, "n_shared_experts")) == 0:
            return routed
        width, has_bias = count * self.config.size("moe_intermediate_size"), self.options.mlp_bias
        shared = self.gated_mlp(x, f"{name}.shared_experts", width, self.activation, has_bias)
        return self.trace.add(routed, shared)

    @cached_property
    def _has_experts(self) -> list[bool]:
        """For each layer, and then for that of the MTP head."""
        config, layers = self.config, self.shape.layers
        if "mlp_layer_types" in config:
            kinds = read_layer_choices(config, "mlp_layer_types", ("dense", "sparse"), layers)
            return [kind == "sparse" for kind in (*kinds, kinds[-1])]
        if read_amount(config, "num_experts") == 0:
            return [False] * (layers + 1)
        first, step = read_amount(config, "first_k_dense_replace"), config.size("moe_layer_freq", 1)
        return [index >= first and index % step == 0 for index in range(layers + 1)]

    def _router(self, x: Value, name: str) -> Router:
        config, logits = self.config, router_logits(self, x, name)
        is_sigmoid = config.choice("scoring_func", ("softmax", "sigmoid"), "softmax") == "sigmoid"
        scoring: Literal["softmax", "sigmoid"] = "sigmoid" if is_sigmoid else "softmax"
        methods = ("greedy", "group_limited_greedy", "noaux_tc")
        method = config.choice("topk_method", methods, "greedy")
        groups, top_groups = config.size("n_group", 1), config.size("topk_group", 1)
        if method == "greedy" or groups == top_groups:
            groups = top_groups = 1
        bias = None
        if method == "noaux_tc":
            bias = self.vector(f"{name}.gate.e_score_correction_bias", logits.width)
        return Router(
            logits,
            read_top_k(self),
            scoring=scoring,
            normalizes=config.flag("norm_topk_prob", False),
            scale=config.number("routed_scaling_factor", 1),
            bias=bias,
            groups=groups,
            top_groups=top_groups,
            group_top_k=2 if method == "noaux_tc" else 1,
        )


def read_layer_choices(config: Config, key: str, kinds: tuple[str, ...], layers: int) -> list[str]:
    """A list with one of `kinds` for each layer. It may go on for the MTP layers."""
    chosen = config.choices(key, kinds)
    if len(chosen) < layers:
        raise config.error(f"{key} has {len(chosen)} entries for {layers} layers")
    return chosen[:layers]


def experts_from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    """llama.cpp leaves out what is switched off, and early files do not name the scoring."""
    metadata = header.metadata
    has_bias = any(name.endswith(".exp_probs_b.bias") for name in header.shapes)
    function = metadata.get("expert_gating_func") or (2 if has_bias else 1)
    return {
        "first_k_dense_replace": metadata.get("leading_dense_block_count", 0),
        "n_shared_experts": metadata.get("expert_shared_count", 0),
        "num_experts": config.get("num_experts", 0),
        "scoring_func": GGUF_SCORING.get(function, function) if type(function) is int else function,
        "topk_method": "noaux_tc" if has_bias else "group_limited_greedy",
        "n_group": metadata.get("expert_group_count") or 1,
        "topk_group": metadata.get("expert_group_used_count") or 1,
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
        "routed_scaling_factor": metadata.get("expert_weights_scale") or 1.0,
    }


GGUF = GgufLayout(
    "deepseek",
    config=experts_from_gguf,
    tensors={
        **GGUF_ROUTER_BIAS,
        **{f"mlp.shared_experts.{own}_proj": f"ffn_{own}_shexp" for own in ("gate", "up", "down")},
    },
)
