"""The mixture-of-experts block (arXiv:1701.06538): a router, and gated MLPs in stacked weights."""

from dataclasses import dataclass

from tokenmill.ir.ops import Activation, Value
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.ops.router import Router
from tokenmill.models.decoder import Decoder
from tokenmill.models.layers import read_count

# The loader looks for each expert's tensors. The largest models have a quarter of this.
_MOST_EXPERTS = 2**17


@dataclass(frozen=True)
class ExpertOptions:
    """Where experts depart from SwiGLU without biases. `MoE` explains the fields."""

    function: Activation | None = None
    """None is the model's."""
    gated: bool = True
    limit: float | None = None
    up_offset: float = 0.0
    has_bias: bool = False
    weighs_inputs: bool = False


def moe(model: Decoder, x: Value, name: str, normalizes: bool) -> Value:
    """The usual block: each token takes the experts with the highest softmax scores.

    With `normalizes`, the chosen experts' weights add up to 1. The config needs `num_experts`,
    `num_experts_per_tok` and `moe_intermediate_size`.
    """
    router = Router(router_logits(model, x, name), read_top_k(model), normalizes=normalizes)
    return routed_experts(model, x, name, router)


def read_top_k(model: Decoder) -> int:
    config = model.config
    top_k, count = config.size("num_experts_per_tok"), config.size("num_experts")
    if top_k > count:
        raise config.error(f"num_experts_per_tok is {top_k}, but there are {count} experts")
    return top_k


def router_logits(model: Decoder, x: Value, name: str, has_bias: bool = False) -> Value:
    """[tokens, experts]. The weight is never quantized, since a small error changes the choice."""
    count = read_count(model.config, "num_experts")
    if (total := count * model.shape.layers) > _MOST_EXPERTS:
        raise model.config.error(f"the layers have {total} experts; the limit is {_MOST_EXPERTS}")
    return model.linear(x, f"{name}.gate", count, has_bias, role="exact")


def routed_experts(
    model: Decoder, x: Value, name: str, router: Router, options: ExpertOptions | None = None
) -> Value:
    """The weighted sum of the experts that `router` chooses, as wide as x."""
    trace, count, options = model.trace, router.logits.width, options or ExpertOptions()
    width = model.config.size("moe_intermediate_size")

    def stacks(layers: tuple[str, ...], rows: int, columns: int) -> tuple[str, str | None]:
        def declare(kind: str, columns: int | None) -> str:
            segments = {f"{name}.experts.{{}}.{layer}.{kind}": rows for layer in layers}
            return trace.weight(segments, columns, members=count)

        return declare("weight", columns), declare("bias", None) if options.has_bias else None

    first_layers = ("gate_proj", "up_proj") if options.gated else ("up_proj",)
    gate_up, gate_up_bias = stacks(first_layers, width, x.width)
    down, down_bias = stacks(("down_proj",), x.width, width)
    routed = trace.record(router)
    return trace.emit(
        MoE(
            x,
            routed.expert_ids,
            routed.expert_weights,
            gate_up,
            down,
            function=options.function or model.activation,
            gated=options.gated,
            limit=options.limit,
            up_offset=options.up_offset,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            weighs_inputs=options.weighs_inputs,
        )
    )
