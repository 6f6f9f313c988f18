"""Qwen2-MoE: Qwen2 with a mixture of experts, and a shared expert that every token takes."""

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.families.qwen2 import Qwen2
from tokenmill.models.family import Family
from tokenmill.models.moe import moe


class Qwen2Moe(Qwen2):
    def read_config(self, config: Config) -> Config:
        return super().read_config(config.with_aliases(num_experts="num_local_experts"))

    def is_sliding(self, index: int, max_window_layers: int) -> bool:
        return index < max_window_layers and index % 2 == 0

    def mlp(self, x: Value, name: str, index: int) -> Value:
        config, trace = self.config, self.trace
        dense_layers = config.values.get("mlp_only_layers")
        is_listed = isinstance(dense_layers, list) and index in dense_layers
        if is_listed or (index + 1) % config.size("decoder_sparse_step", 1):
            return super().mlp(x, name, index)
        routed = moe(self, x, name, normalizes=config.flag("norm_topk_prob", False))
        if not config.values.get("shared_expert_intermediate_size"):
            return routed
        width = config.size("shared_expert_intermediate_size")
        shared = self.gated_mlp(x, f"{name}.shared_expert", width, self.activation, has_bias=False)
        gate = self.linear(x, f"{name}.shared_expert_gate", 1, role="exact")
        return trace.add(routed, trace.multiply(shared, trace.activate(gate, "sigmoid")))


FAMILY = Family(Qwen2Moe, model_types=("qwen2_moe",), gguf=GgufLayout("qwen2moe"))
