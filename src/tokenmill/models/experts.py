"""The decoder whose MLPs are mixtures of experts."""

from functools import partial

from tokenmill.ir.ops import Value
from tokenmill.models.builder import read_count
from tokenmill.models.decoder import Decoder

# Each is traced before the tensors are looked for. The largest models have a quarter of this.
_MOST_EXPERTS = 2**17


class ExpertDecoder(Decoder):
    """The config has Qwen2-MoE's keys."""

    def mlp(self, x: Value, name: str, index: int) -> Value:
        config, trace = self.config, self.trace
        dense_layers = config.values.get("mlp_only_layers")
        is_listed = isinstance(dense_layers, list) and index in dense_layers
        if is_listed or (index + 1) % config.size("decoder_sparse_step", 1):
            return super().mlp(x, name, index)

        count, chosen = read_count(config, "num_experts"), config.size("num_experts_per_tok")
        if chosen > count:
            raise config.error(f"num_experts_per_tok is {chosen}, but there are {count} experts")
        if (total := count * self.shape.layers) > _MOST_EXPERTS:
            raise config.error(f"the layers have {total} experts; the limit is {_MOST_EXPERTS}")
        expert = partial(self.gated_mlp, function=self.activation, has_bias=False)
        width = config.size("moe_intermediate_size")
        experts = [
            trace.branch(x.width, partial(expert, name=f"{name}.experts.{number}", width=width))
            for number in range(count)
        ]
        scores = self.linear(x, f"{name}.gate", count, role="exact")
        routed = trace.mixture(x, experts, scores, chosen, config.flag("norm_topk_prob", False))
        if not config.values.get("shared_expert_intermediate_size"):
            return routed
        shared = expert(x, f"{name}.shared_expert", config.size("shared_expert_intermediate_size"))
        gate = trace.activate(
            self.linear(x, f"{name}.shared_expert_gate", 1, role="exact"), "sigmoid"
        )
        return trace.add(routed, trace.multiply(shared, gate))
