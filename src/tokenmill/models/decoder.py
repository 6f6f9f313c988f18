"""The pre-norm decoder that Llama and its relatives share."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.ir.ops import Value
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.tracer import Tracer
from tokenmill.models.config import Config
from tokenmill.models.rope import read_rope

_MAX_LAYERS = 4096


@dataclass(frozen=True)
class DecoderOptions:
    """Where a family departs from the plainest Llama."""

    default_context_window: int
    default_head_size: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False


class Decoder:
    def __init__(self, config: Config, options: DecoderOptions) -> None:
        config.choice("hidden_act", ("silu", "swish"), "silu")
        self.config = config
        self.options = options
        self.trace = Tracer()
        self.hidden = config.size("hidden_size")
        self.layers = config.size("num_hidden_layers")
        self.heads = config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        default_head_size = options.default_head_size or self.hidden // self.heads
        self.head_size = config.size("head_dim", default_head_size)
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        if self.heads % self.kv_heads:
            raise config.error("num_attention_heads must be a multiple of num_key_value_heads")
        if self.layers > _MAX_LAYERS:
            raise config.error(f"num_hidden_layers is {self.layers}; the limit is {_MAX_LAYERS}")

    def plan(self) -> ModelPlan:
        trace, config = self.trace, self.config
        window = config.size("max_position_embeddings", self.options.default_context_window)
        rope = read_rope(config, self.head_size, window)
        embedding, head = self.vocabulary_weights()

        x = trace.embed(embedding)
        rotation = trace.rotation(rope.frequencies.tolist(), rope.scale)
        for index in range(self.layers):
            x = self.layer(x, f"model.layers.{index}", rotation, is_last=index == self.layers - 1)
        logits = trace.linear(self.norm(x, "model.norm"), head)
        return ModelPlan(
            programs={"main": trace.program(logits)},
            weights=trace.weights,
            state=tuple(trace.state),
            context_window=rope.context_window,
            derived_tensors=("rotary_emb.inv_freq",),
        )

    def vocabulary_weights(self) -> tuple[str, str]:
        size = self.config.size("vocab_size")
        embedding, head = "model.embed_tokens.weight", "lm_head.weight"
        if self.config.flag("tie_word_embeddings", False):
            tied = self.trace.weight({embedding: size}, self.hidden, [head], is_vocabulary=True)
            return tied, tied
        return (
            self.trace.weight({embedding: size}, self.hidden, is_vocabulary=True),
            self.trace.weight({head: size}, self.hidden, is_vocabulary=True),
        )

    def layer(self, x: Value, name: str, rotation: Value, is_last: bool) -> Value:
        trace = self.trace
        mixed = self.attend(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", rotation)
        if is_last:
            # Past the last attention, no row affects another.
            x, mixed = trace.output_rows(x), trace.output_rows(mixed)
        output = {f"{name}.self_attn.o_proj": self.hidden}
        x = trace.add(x, self.project(mixed, output, self.options.output_bias))
        normed = self.norm(x, f"{name}.post_attention_layernorm")
        return trace.add(x, self.mlp(normed, f"{name}.mlp"))

    def attend(self, x: Value, name: str, rotation: Value) -> Value:
        trace = self.trace
        widths = {
            f"{name}.q_proj": self.heads * self.head_size,
            f"{name}.k_proj": self.kv_heads * self.head_size,
            f"{name}.v_proj": self.kv_heads * self.head_size,
        }
        fused = self.project(x, widths, self.options.qkv_bias)
        queries, keys, values = fused.split(*widths.values())
        if self.options.head_norm:
            queries = self.norm(queries, f"{name}.q_norm", self.head_size)
            keys = self.norm(keys, f"{name}.k_norm", self.head_size)
        queries, keys = trace.rope(queries, rotation), trace.rope(keys, rotation)
        return trace.attention(queries, keys, values, self.head_size)

    def mlp(self, x: Value, name: str) -> Value:
        width, bias = self.config.size("intermediate_size"), self.options.mlp_bias
        gate_and_up = self.project(x, {f"{name}.gate_proj": width, f"{name}.up_proj": width}, bias)
        gated = self.trace.swiglu(gate_and_up)
        return self.project(gated, {f"{name}.down_proj": self.hidden}, bias)

    def project(self, x: Value, widths: Mapping[str, int], has_bias: bool) -> Value:
        """Apply the named linear layers as one product, with their outputs side by side."""

        def segments(kind: str) -> dict[str, int]:
            return {f"{name}.{kind}": width for name, width in widths.items()}

        weight = self.trace.weight(segments("weight"), x.width)
        bias = self.trace.weight(segments("bias")) if has_bias else None
        return self.trace.linear(x, weight, bias)

    def norm(self, x: Value, name: str, width: int | None = None) -> Value:
        weight = self.trace.weight({f"{name}.weight": width or x.width})
        return self.trace.rms_norm(x, weight, self.epsilon)


def refuse_sliding_window(config: Config) -> None:
    """Qwen configs name a window that is nearly always switched off."""
    if not config.flag("use_sliding_window", False) or "sliding_window" not in config:
        return
    if "layer_types" in config:
        slides = "sliding_attention" in config.values["layer_types"]
    else:
        slides = config.values.get("max_window_layers", 28) < config.size("num_hidden_layers")
    if slides:
        raise config.error("use_sliding_window is on, and sliding windows are not supported")
