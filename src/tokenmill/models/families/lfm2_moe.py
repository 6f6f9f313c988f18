"""LFM2 with experts after its first layers, which a sigmoid router chooses."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.contracts.layouts import GgufHeader
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.router import Router
from tokenmill.models.config import Config
from tokenmill.models.families.lfm2 import GGUF, Lfm2
from tokenmill.models.family import Family
from tokenmill.models.moe import read_top_k, routed_experts, router_logits


class Lfm2Moe(Lfm2):
    def read_mlp_width(self, config: Config) -> int:
        return config.size("intermediate_size")

    def mlp(self, x: Value, name: str, index: int) -> Value:
        config = self.config
        dense_layers = config.values.get("num_dense_layers", 2)
        if dense_layers != 0 and index < config.size("num_dense_layers", 2):
            return super().mlp(x, name, index)
        logits, has_bias = router_logits(self, x, name), config.flag("use_expert_bias", True)
        router = Router(
            logits,
            read_top_k(self),
            scoring="sigmoid",
            normalizes=config.flag("norm_topk_prob", True),
            epsilon=1e-6,
            scale=config.number("routed_scaling_factor", 1),
            bias=self.vector(f"{name}.expert_bias", logits.width) if has_bias else None,
        )
        return routed_experts(self, x, name, router)


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    return GGUF.config(header, config) | {
        "num_dense_layers": config.get("num_dense_layers", 0),
        "use_expert_bias": any(header.layers_with("exp_probs_b.bias")),
    }


FAMILY = Family(
    Lfm2Moe,
    model_types=("lfm2_moe",),
    gguf=replace(
        GGUF,
        architecture="lfm2moe",
        keys={**GGUF.keys, "num_dense_layers": "leading_dense_block_count"},
        config=_from_gguf,
        tensors={**GGUF.tensors, "mlp.expert_bias": "exp_probs_b.bias"},
        fixed_keys={"expert_gating_func": 2},  # Sigmoid.
    ),
)
