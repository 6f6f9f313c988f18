"""The layers that every family is made of. Each declares its weights and traces its operations."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.ir.ops import Activation, Slot, Value
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.tracer import Tracer
from tokenmill.ir.weights import Role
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
    """A number of layers or experts. It is bounded, since each costs time before any is checked."""
    if (count := config.size(key, default)) > _MOST_LAYERS:
        raise config.error(f"{key} is {count}; the limit is {_MOST_LAYERS}")
    return count


def head_size_of(config: Config, hidden: int, heads: int) -> int:
    if hidden % heads:
        raise config.error(f"{heads} heads do not divide the hidden size of {hidden}")
    return hidden // heads


@dataclass(frozen=True)
class NormStyle:
    epsilon: float
    layer_norm: bool = False
    """LayerNorm, which subtracts the mean and has a bias, in place of RMSNorm."""


class Layers:
    """A tracer with the usual layers. Each `name` is a module's path, such as "model.norm"."""

    def __init__(self, config: Config, norms: NormStyle) -> None:
        self.config = config
        self.norms = norms
        self.trace = Tracer()

    def vector(self, name: str, width: int) -> str:
        """Declares the tensor `name` of [width], and returns the weight's name."""
        return self.trace.weight({name: width})

    def embedding_table(self, name: str, rows: int, width: int, role: Role = "exact") -> str:
        """Declares a table of [rows, width], and returns the weight's name."""
        return self.trace.weight({f"{name}.weight": rows}, width, role)

    def linear(
        self, x: Value, name: str, width: int, has_bias: bool = False, role: Role = "layer"
    ) -> Value:
        return self.fused_linear(x, {name: width}, has_bias, role)

    def fused_linear(
        self, x: Value, widths: Mapping[str, int], has_bias: bool, role: Role = "layer"
    ) -> Value:
        """The named linear layers as one product, with their outputs side by side."""

        def segments(kind: str) -> dict[str, int]:
            return {f"{name}.{kind}": width for name, width in widths.items()}

        weight = self.trace.weight(segments("weight"), x.width, role)
        bias = self.trace.weight(segments("bias")) if has_bias else None
        return self.trace.linear(x, weight, bias)

    def projections(
        self, x: Value, name: str, widths: Mapping[str, int], has_bias: bool, role: Role = "layer"
    ) -> list[Value]:
        """Linear layers of the module `name` as one product, with an output for each."""
        named = {f"{name}.{layer}": width for layer, width in widths.items()}
        return self.fused_linear(x, named, has_bias, role).split(*widths.values())

    def norm(self, x: Value, name: str, group: int | None = None) -> Value:
        """With a `group`, each run of so many columns is normalized alone, by the same weights."""
        width, centers = group or x.width, self.norms.layer_norm
        bias = self.vector(f"{name}.bias", width) if centers else None
        weight = self.vector(f"{name}.weight", width)
        return self.trace.norm(x, width, self.norms.epsilon, centers, weight, bias)

    def plain_mlp(
        self, x: Value, name: str, width: int, function: Activation, has_bias: bool
    ) -> Value:
        """down_proj(function(up_proj(x))), with `width` hidden columns."""
        hidden = self.trace.activate(self.linear(x, f"{name}.up_proj", width, has_bias), function)
        return self.linear(hidden, f"{name}.down_proj", x.width, has_bias)

    def gated_mlp(
        self, x: Value, name: str, width: int, function: Activation, has_bias: bool
    ) -> Value:
        """down_proj(function(gate_proj(x)) * up_proj(x)): SwiGLU and its kin (arXiv:2002.05202)."""
        widths = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        hidden = self.trace.gate(self.fused_linear(x, widths, has_bias), function)
        return self.linear(hidden, f"{name}.down_proj", x.width, has_bias)

    def self_attention(
        self,
        x: Value,
        name: str,
        heads: int,
        style: AttentionStyle,
        has_bias: bool,
        slot: Slot | None = None,
    ) -> Value:
        """Multi-head attention with its four projections, and without RoPE or grouped queries."""
        widths = dict.fromkeys(("q_proj", "k_proj", "v_proj"), heads * style.head_size)
        queries, *others = self.projections(x, name, widths, has_bias)
        attended = self.trace.attention(queries, others, style, slot)
        return self.linear(attended, f"{name}.o_proj", x.width, has_bias)


class Model(ABC):
    """A family's model, made from a `Config`."""

    @abstractmethod
    def plan(self) -> ModelPlan:
        """Traces the model. Call it once."""
