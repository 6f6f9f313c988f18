"""Layers that every family is made of."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.ir.ops import Activation, AttentionStyle, Slot, Value
from tokenmill.ir.plan import Role
from tokenmill.ir.tracer import Tracer
from tokenmill.models.config import Config

_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh"),
    "gelu": "gelu",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "relu_squared",
}
_MOST_LAYERS = 4096


def read_activation(config: Config, key: str, default: str) -> Activation:
    return _ACTIVATIONS[config.choice(key, tuple(_ACTIVATIONS), default)]


def read_count(config: Config, key: str, default: int | None = None) -> int:
    """Of layers or experts, each of which is traced."""
    if (count := config.size(key, default)) > _MOST_LAYERS:
        raise config.error(f"{key} is {count}; the limit is {_MOST_LAYERS}")
    return count


@dataclass(frozen=True)
class NormStyle:
    epsilon: float
    centers: bool = False
    """LayerNorm, which has a bias too, and not RMSNorm."""


class Builder:
    def __init__(self, config: Config, norms: NormStyle) -> None:
        self.config = config
        self.norms = norms
        self.trace = Tracer()

    def vector(self, name: str, width: int) -> str:
        return self.trace.weight({name: width})

    def lookup(self, name: str, rows: int, width: int, role: Role = "exact") -> str:
        return self.trace.weight({f"{name}.weight": rows}, width, role)

    def project(
        self, x: Value, widths: Mapping[str, int], has_bias: bool, role: Role = "layer"
    ) -> Value:
        """Apply the named linear layers as one product, with their outputs side by side."""

        def segments(kind: str) -> dict[str, int]:
            return {f"{name}.{kind}": width for name, width in widths.items()}

        weight = self.trace.weight(segments("weight"), x.width, role)
        bias = self.trace.weight(segments("bias")) if has_bias else None
        return self.trace.linear(x, weight, bias)

    def project_apart(
        self, x: Value, name: str, widths: Mapping[str, int], has_bias: bool, role: Role = "layer"
    ) -> list[Value]:
        named = {f"{name}.{layer}": width for layer, width in widths.items()}
        return self.project(x, named, has_bias, role).split(*widths.values())

    def linear(
        self, x: Value, name: str, width: int, has_bias: bool = False, role: Role = "layer"
    ) -> Value:
        return self.project(x, {name: width}, has_bias, role)

    def norm(self, x: Value, name: str, group: int | None = None) -> Value:
        """With a `group`, each is normalized alone, by the same weights."""
        width, centers = group or x.width, self.norms.centers
        bias = self.vector(f"{name}.bias", width) if centers else None
        weight = self.vector(f"{name}.weight", width)
        return self.trace.norm(x, width, self.norms.epsilon, centers, weight, bias)

    def plain_mlp(
        self, x: Value, name: str, width: int, function: Activation, has_bias: bool
    ) -> Value:
        hidden = self.trace.activate(self.linear(x, f"{name}.up_proj", width, has_bias), function)
        return self.linear(hidden, f"{name}.down_proj", x.width, has_bias)

    def gated_mlp(
        self, x: Value, name: str, width: int, function: Activation, has_bias: bool
    ) -> Value:
        both = self.project(x, {f"{name}.gate_proj": width, f"{name}.up_proj": width}, has_bias)
        return self.linear(self.trace.gate(both, function), f"{name}.down_proj", x.width, has_bias)

    def self_attention(
        self,
        x: Value,
        name: str,
        heads: int,
        style: AttentionStyle,
        has_bias: bool,
        slot: Slot | None = None,
        input_role: Role = "layer",
    ) -> Value:
        """The plain kind, with as many heads of keys as of queries and no rotation."""
        widths = dict.fromkeys(("q_proj", "k_proj", "v_proj"), heads * style.head_size)
        queries, *others = self.project_apart(x, name, widths, has_bias, input_role)
        mixed = self.trace.attention(queries, others, style, slot)
        return self.linear(mixed, f"{name}.o_proj", x.width, has_bias)


def head_size_of(config: Config, hidden: int, heads: int) -> int:
    if hidden % heads:
        raise config.error(f"{heads} heads do not divide the hidden size of {hidden}")
    return hidden // heads
