"""The decoder that most families share. They give options, and override what is left."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import AttentionStyle, Value
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.builder import Builder, NormStyle, read_activation, read_count
from tokenmill.models.config import Config, Tap
from tokenmill.models.pooling import pooled_plan, pooling_of
from tokenmill.models.rope import Rope, read_rope

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MOST_HEADS = 8192


@dataclass(frozen=True)
class DecoderOptions:
    """Where a family departs from the plainest Llama."""

    layer_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    gated: bool = True
    positions: Literal["halves", "neighbours", "learned", "alibi"] = "halves"
    """The first two are RoPE, by how it pairs a head's values."""
    position_offset: int = 0
    norms_heads: bool = False
    """Whether queries and keys are normalized."""
    norms_inputs: bool = True
    norms_outputs: bool = False
    parallel: Literal["shared norm", "own norms"] | None = None
    """Whether attention and the MLP both read the layer's input."""
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    slides: tuple[bool, ...] = (False,)
    """Which layers have the config's sliding window. The pattern repeats."""
    naming: Naming = field(default_factory=Naming)


@dataclass(frozen=True)
class Shape:
    """A config's sizes, under Llama's keys."""

    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int

    @staticmethod
    def of(config: Config) -> "Shape":
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.error("num_attention_heads must be a multiple of num_key_value_heads")
        head_size = config.size("head_dim", hidden // heads)
        if max(heads, head_size) > _MOST_HEADS:
            raise config.error(f"the number and the size of heads must be up to {_MOST_HEADS}")
        return Shape(hidden, read_count(config, "num_hidden_layers"), heads, kv_heads, head_size)

    @property
    def qkv(self) -> dict[str, int]:
        shared = self.kv_heads * self.head_size
        return {"q_proj": self.heads * self.head_size, "k_proj": shared, "v_proj": shared}


class Decoder(Builder):
    def __init__(self, config: Config, options: DecoderOptions) -> None:
        super().__init__(config, NormStyle(config.number("rms_norm_eps", 1e-6), options.layer_norm))
        self.options = options
        self.shape = Shape.of(config)
        self.activation = read_activation(config, "hidden_act", "silu")
        self.vocabulary_size = config.size("vocab_size")
        self.window = config.size("max_position_embeddings")
        self.pooling = pooling_of(config, "last")
        self._rotations: dict[bool, Value] = {}

    def plan(self) -> ModelPlan:
        x, inputs = self.embed(), []
        for index in range(self.shape.layers):
            inputs.append(x)
            x = self.layer(x, index)
        x = self.finish(x)
        rotates = self.options.positions in ("halves", "neighbours")
        window = self.rope(slides=False).context_window if rotates else self.window
        # Embedding models are often saved without their outer module.
        aliases = {r"^(?=(layers|embed_tokens|norm)\.)": "model."}
        naming = self.options.naming.extended(aliases, (r"rotary_emb\.inv_freq$",))
        if self.pooling is not None:
            naming = naming.extended({}, (r"^lm_head\.",))
            return pooled_plan(self, x, self.pooling, window, self.vocabulary_size, naming)
        taps = tuple(self._tapped(tap, inputs, x) for tap in self.config.wishes.taps)
        logits = self.logits(self.trace.output_rows(x) if taps else x)
        programs = {"main": self.trace.program(logits, taps)}
        weights, state = self.trace.weights, tuple(self.trace.state)
        return ModelPlan(programs, weights, state, window, self.vocabulary_size, naming)

    def _tapped(self, tap: Tap, inputs: list[Value], final: Value) -> Value:
        if tap == "final":
            return final
        layer = len(inputs) // 2 if tap == "middle" else tap
        if not -len(inputs) <= layer < len(inputs):
            raise self.config.error(f"the draft head reads layer {layer}, which this model lacks")
        return inputs[layer]

    @cached_property
    def is_tied(self) -> bool:
        return self.config.flag("tie_word_embeddings", False)

    def embed(self) -> Value:
        trace, options = self.trace, self.options
        x = trace.scale(self.embed_tokens(self.shape.hidden), options.embedding_scale)
        return self.add_positions(x) if options.positions == "learned" else x

    def embed_tokens(self, width: int) -> Value:
        copies = [HEAD] if self.is_tied else []
        return self.trace.embed(
            self.trace.weight({EMBEDDING: self.vocabulary_size}, width, "vocabulary", copies)
        )

    def add_positions(self, x: Value) -> Value:
        offset = self.options.position_offset
        table = self.lookup("model.embed_positions", self.window + offset, x.width)
        return self.trace.add(x, self.trace.embed(table, "positions", offset))

    def finish(self, x: Value) -> Value:
        return self.norm(x, "model.norm")

    def logits(self, x: Value) -> Value:
        trace, size, cap = self.trace, self.vocabulary_size, self.options.logit_softcap
        head = EMBEDDING if self.is_tied else trace.weight({HEAD: size}, x.width, "vocabulary")
        logits = trace.linear(
            x, head, self.vector("lm_head.bias", size) if self.options.head_bias else None
        )
        return logits if cap is None else trace.activate(logits, "tanh", 1 / cap, cap)

    def layer(self, x: Value, index: int) -> Value:
        trace, options, name = self.trace, self.options, f"model.layers.{index}"

        def normed(value: Value, norm: str, applies: bool) -> Value:
            return self.norm(value, f"{name}.{norm}") if applies else value

        first_input = normed(x, "input_layernorm", options.norms_inputs)
        mixed, output_layer = self.mix(first_input, name, index)
        x, first_input, mixed = self.narrow(index, x, first_input, mixed)
        attended = self.linear(mixed, output_layer, x.width, options.output_bias)
        total = trace.add(x, normed(attended, "attention_output_norm", options.norms_outputs))
        if options.parallel == "shared norm":
            second_input = first_input
        else:
            source = x if options.parallel else total
            second_input = normed(source, "post_attention_layernorm", options.norms_inputs)
        fed = self.mlp(second_input, f"{name}.mlp", index)
        return trace.add(total, normed(fed, "mlp_output_norm", options.norms_outputs))

    def narrow(self, index: int, *values: Value) -> list[Value]:
        """Past the last attention no row affects another, so only the output rows go on."""
        if index < self.shape.layers - 1 or self.pooling is not None or self.config.wishes.taps:
            return list(values)
        return [self.trace.output_rows(value) for value in values]

    def mix(self, x: Value, name: str, index: int) -> tuple[Value, str]:
        """What tokens learn from each other, and the name of the layer that projects it."""
        name = f"{name}.self_attn"
        projected = self.project_apart(x, name, self.shape.qkv, self.options.qkv_bias)
        return self.attend(projected, name, index), f"{name}.o_proj"

    def attend(self, projected: list[Value], name: str, index: int) -> Value:
        trace, options, head_size = self.trace, self.options, self.shape.head_size
        queries, keys, values = projected
        if options.norms_heads:
            queries = self.norm_heads(queries, f"{name}.q_norm")
            keys = self.norm_heads(keys, f"{name}.k_norm")
        slides = options.slides[index % len(options.slides)]
        if options.positions in ("halves", "neighbours"):
            rotation, neighbours = self.rotation(slides), options.positions == "neighbours"
            queries = trace.rope(queries, rotation, head_size, neighbours)
            keys = trace.rope(keys, rotation, head_size, neighbours)
        style = self.attention_style(slides)
        slot = None if self.pooling else trace.cache_slot(self.shape.kv_heads, style)
        return trace.attention(queries, (keys, values), style, slot)

    def attention_style(self, slides: bool) -> AttentionStyle:
        config, options, head_size = self.config, self.options, self.shape.head_size
        window = config.size("sliding_window") if slides and "sliding_window" in config else None
        if (wanted := config.wishes.sliding_window) is not None:
            window = min(wanted, window or wanted)
        return AttentionStyle(
            head_size=head_size,
            scale=options.attention_scale or head_size**-0.5,
            reach="whole" if self.pooling and not config.flag("is_causal", True) else "causal",
            window=window,
            sinks=config.wishes.sinks if window else 0,
            softcap=options.attention_softcap,
            slopes=alibi_slopes(self.shape.heads) if options.positions == "alibi" else (),
        )

    def norm_heads(self, x: Value, name: str) -> Value:
        return self.norm(x, name, self.shape.head_size)

    def rope(self, slides: bool) -> Rope:
        return read_rope(self.config, self.shape.head_size, self.window, slides)

    def rotation(self, slides: bool) -> Value:
        if slides not in self._rotations:
            rope = self.rope(slides)
            self._rotations[slides] = self.trace.rotation(rope.frequencies.tolist(), rope.scale)
        return self._rotations[slides]

    def mlp(self, x: Value, name: str, index: int) -> Value:
        block = self.gated_mlp if self.options.gated else self.plain_mlp
        return block(
            x, name, self.config.size("intermediate_size"), self.activation, self.options.mlp_bias
        )


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for a power of two of heads. The rest fall between its terms."""
    count = 2 ** int(math.log2(heads))
    exponents = [*range(2, 2 * count + 1, 2), *range(1, 2 * (heads - count), 2)]
    return tuple(2 ** (-4 * exponent / count) for exponent in exponents)


def sliding_layers(config: Config, usual: tuple[bool, ...]) -> tuple[bool, ...]:
    if "layer_types" not in config:
        return usual
    kinds = config.choices("layer_types", ("full_attention", "sliding_attention"))
    return tuple(kind == "sliding_attention" for kind in kinds)
