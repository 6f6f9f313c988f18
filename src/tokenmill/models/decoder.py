"""The decoder-only transformer that most families share. Without options it is a Llama."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.plan import ModelPlan, Pooling
from tokenmill.models.config import Config, Tap
from tokenmill.models.layers import Layers, Model, NormStyle, read_activation, read_count
from tokenmill.models.pooling import pooled_plan, pooling_of
from tokenmill.models.rope import Rope, read_rope

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MOST_HEADS = 8192


@dataclass(frozen=True)
class DecoderOptions:
    """Where a family departs from the plainest Llama."""

    layer_norm: bool = False
    """LayerNorm in place of RMSNorm."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    gated_mlp: bool = True
    positions: Literal["rope", "interleaved rope", "learned", "alibi"] = "rope"
    """Plain RoPE pairs the two halves of a head, and interleaved RoPE pairs neighbours."""
    position_offset: int = 0
    """The row of the learned table that position 0 takes."""
    rope_layers: tuple[bool, ...] = (True,)
    """Which layers apply RoPE. The pattern repeats."""
    sliding_layers: tuple[bool, ...] = (False,)
    """Which layers have the config's sliding window. The pattern repeats."""
    qk_norm: bool = False
    pre_norms: bool = True
    """Whether the inputs of attention and of the MLP are normalized."""
    post_norms: bool = False
    """Whether their outputs are, before they join the residual stream."""
    parallel_residual: Literal["shared norm", "own norms"] | None = None
    """Set where attention and the MLP both read the layer's input."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    """A factor on the outputs of attention and of the MLP."""
    attention_scale: float | None = None
    """None is 1 / sqrt(head size)."""
    attention_softcap: float | None = None
    sink_logits: bool = False
    """Whether each head has a learned score that joins its softmax."""
    logit_scale: float = 1.0
    logit_softcap: float | None = None

    @property
    def has_rope(self) -> bool:
        return self.positions in ("rope", "interleaved rope")


@dataclass(frozen=True)
class Shape:
    """A decoder's sizes."""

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
        """The output widths of the query, key and value projections."""
        shared = self.kv_heads * self.head_size
        return {"q_proj": self.heads * self.head_size, "k_proj": shared, "v_proj": shared}


class Decoder(Layers, Model):
    """A family overrides `read_config`, `read_options` and `naming`, and any block that differs.

    Weights have Llama's names in the plan, whatever the checkpoint calls them.
    """

    embedding_architecture: ClassVar[str | None] = None
    """The class in `architectures` that marks a checkpoint without a head as an embedding model."""
    runs_mtp: ClassVar[bool] = False
    """Whether `layer`, at the index after the last, traces the layer of the family's MTP head."""

    def __init__(self, config: Config) -> None:
        config = self.read_config(config)
        self.shape = Shape.of(config)
        self.options = self.read_options(config)
        epsilon = config.number("rms_norm_eps", 1e-6)
        super().__init__(config, NormStyle(epsilon, self.options.layer_norm))
        self.activation = read_activation(config, "hidden_act", "silu")
        self.vocabulary_size = config.size("vocab_size")
        self.window = config.size("max_position_embeddings")
        self.pooling = pooling_of(config, "last")
        headless = self.embedding_architecture
        if self.pooling is None and headless and config.is_architecture(headless):
            self.pooling = Pooling("last", normalizes=True)
        self._rotations: dict[bool, Value] = {}

    def read_config(self, config: Config) -> Config:
        """The config under Llama's keys, with the family's defaults."""
        return config

    def read_options(self, config: Config) -> DecoderOptions:
        """`config` is the result of `read_config`, and `self.shape` is set."""
        return DecoderOptions()

    def naming(self) -> Naming:
        """How the family's safetensors depart from Llama's names."""
        return Naming()

    def plan(self) -> ModelPlan:
        x, inputs = self.embed(), []
        for index in range(self.shape.layers):
            inputs.append(x)
            x = self.layer(x, index)
        x = self.final_norm(x)
        window = (
            self.rope(is_sliding=False).context_window if self.options.has_rope else self.window
        )
        # Embedding models are often saved without their outer module.
        aliases = {r"^(?=(layers|embed_tokens|norm)\.)": "model."}
        naming = self.naming().extended(aliases, (r"rotary_emb\.inv_freq$",))
        if self.pooling is not None:
            naming = naming.extended({}, (r"^lm_head\.",))
            return pooled_plan(self, x, self.pooling, window, self.vocabulary_size, naming)
        taps = {
            f"tap {number}": self._tapped(tap, inputs, x)
            for number, tap in enumerate(self.config.overrides.taps)
        }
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

    @property
    def gate_up_widths(self) -> dict[str, int]:
        """The output widths of a gated MLP's first two projections."""
        return dict.fromkeys(("gate_proj", "up_proj"), self.config.size("intermediate_size"))

    def embed(self) -> Value:
        """The first layer's input, [tokens, hidden]."""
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
        table = self.embedding_table("model.embed_positions", self.window + offset, x.width)
        return self.trace.add(x, self.trace.embed(table, "positions", offset))

    def final_norm(self, x: Value) -> Value:
        return self.norm(x, "model.norm")

    def logits(self, x: Value) -> Value:
        """From [output rows, hidden] to [output rows, vocabulary]."""
        trace, options, size = self.trace, self.options, self.vocabulary_size
        head = EMBEDDING if self.is_tied else trace.weight({HEAD: size}, x.width, "vocabulary")
        bias = self.vector("lm_head.bias", size) if options.head_bias else None
        # The input is scaled because it is far narrower than the logits.
        logits = trace.linear(trace.scale(x, options.logit_scale), head, bias)
        cap = options.logit_softcap
        return logits if cap is None else trace.activate(logits, "tanh", 1 / cap, cap)

    def layer(self, x: Value, index: int) -> Value:
        """One block: the token mixer and then the MLP, each added to the residual stream x."""
        trace, options, name = self.trace, self.options, f"model.layers.{index}"

        def pre_norm(value: Value, norm: str) -> Value:
            return self.norm(value, f"{name}.{norm}") if options.pre_norms else value

        def add_residual(stream: Value, output: Value, norm: str) -> Value:
            if options.post_norms:
                output = self.norm(output, f"{name}.{norm}")
            return trace.add(stream, trace.scale(output, options.residual_scale))

        normed = pre_norm(x, "input_layernorm")
        mixed, output_layer = self.token_mixer(normed, name, index)
        x, normed, mixed = self.keep_output_rows(index, x, normed, mixed)
        attended = self.linear(mixed, output_layer, x.width, self.has_output_bias(index))
        stream = add_residual(x, attended, "attention_output_norm")
        if options.parallel_residual != "shared norm":
            source = x if options.parallel_residual else stream
            normed = pre_norm(source, "post_attention_layernorm")
        return add_residual(stream, self.mlp(normed, f"{name}.mlp", index), "mlp_output_norm")

    def has_output_bias(self, index: int) -> bool:
        """Whether the output projection of this layer's token mixer has one."""
        return self.options.output_bias

    def layer_types(self, supported: tuple[str, ...]) -> list[str]:
        """The config's `layer_types`, which must have an entry for each layer."""
        kinds = self.config.choices("layer_types", supported)
        if len(kinds) != self.shape.layers:
            raise self.config.error(f"layer_types must have {self.shape.layers} entries")
        return kinds

    def keep_output_rows(self, index: int, *values: Value) -> list[Value]:
        """Drops the rows that need no logits after the last attention, where none reads another."""
        if index < self.shape.layers - 1 or self.pooling is not None or self.config.overrides.taps:
            return list(values)
        return [self.trace.output_rows(value) for value in values]

    def token_mixer(self, x: Value, name: str, index: int) -> tuple[Value, str]:
        """Attention, or a recurrence in its place, up to its output projection.

        Returns that projection's input and its name, so that `layer` can drop rows before it.
        """
        name = f"{name}.self_attn"
        projected = self.projections(x, name, self.shape.qkv, self.options.qkv_bias)
        return self.attention(projected, name, index), f"{name}.o_proj"

    def attention(self, projected: list[Value], name: str, index: int) -> Value:
        """From the projected queries, keys and values to [tokens, heads * head size]."""
        trace, options, head_size = self.trace, self.options, self.shape.head_size
        queries, keys, values = projected
        if options.qk_norm:
            queries = self.qk_norm(queries, f"{name}.q_norm")
            keys = self.qk_norm(keys, f"{name}.k_norm")
        is_sliding = _of_layer(options.sliding_layers, index)
        if options.has_rope and _of_layer(options.rope_layers, index):
            rotation = self.rotation(is_sliding)
            is_interleaved = options.positions == "interleaved rope"
            queries = trace.rope(queries, rotation, head_size, is_interleaved)
            keys = trace.rope(keys, rotation, head_size, is_interleaved)
        style = self.attention_style(is_sliding)
        if options.sink_logits:
            style = replace(style, sink_logits=self.vector(f"{name}.sinks", self.shape.heads))
        slot = None if self.pooling else trace.cache_slot(self.shape.kv_heads, style)
        return trace.attention(queries, (keys, values), style, slot)

    def attention_style(self, is_sliding: bool) -> AttentionStyle:
        config, options, head_size = self.config, self.options, self.shape.head_size
        has_window = is_sliding and "sliding_window" in config
        window = config.size("sliding_window") if has_window else None
        is_bidirectional = self.pooling is not None and not config.flag("is_causal", True)
        if window and is_bidirectional:
            window += 1  # The config then gives the furthest distance, without the query's place.
        if (wanted := config.overrides.sliding_window) is not None:
            window = min(wanted, window or wanted)
        return AttentionStyle(
            head_size=head_size,
            scale=options.attention_scale or head_size**-0.5,
            mask="bidirectional" if is_bidirectional else "causal",
            window=window,
            sinks=config.overrides.sink_tokens if window else 0,
            softcap=options.attention_softcap,
            slopes=alibi_slopes(self.shape.heads) if options.positions == "alibi" else (),
        )

    def qk_norm(self, x: Value, name: str) -> Value:
        """Normalizes each head of the queries or the keys, all by the same weights."""
        return self.norm(x, name, self.shape.head_size)

    def rope(self, is_sliding: bool) -> Rope:
        return read_rope(self.config, self.shape.head_size, self.window, is_sliding)

    def rotation(self, is_sliding: bool) -> Value:
        """RoPE's cosines and sines, traced once for all the layers of one kind."""
        if is_sliding not in self._rotations:
            rope = self.rope(is_sliding)
            self._rotations[is_sliding] = self.trace.rotation(rope.frequencies.tolist(), rope.scale)
        return self._rotations[is_sliding]

    def mlp(self, x: Value, name: str, index: int) -> Value:
        block = self.gated_mlp if self.options.gated_mlp else self.plain_mlp
        width = self.config.size("intermediate_size")
        return block(x, name, width, self.activation, self.options.mlp_bias)


def _of_layer(pattern: tuple[bool, ...], index: int) -> bool:
    return pattern[index % len(pattern)]


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """ALiBi's slope for each head (arXiv:2108.12409).

    They are a geometric series for a power of two of heads. The rest fall between its terms.
    """
    count = 2 ** int(math.log2(heads))
    exponents = [*range(2, 2 * count + 1, 2), *range(1, 2 * (heads - count), 2)]
    return tuple(2 ** (-4 * exponent / count) for exponent in exponents)


def read_sliding_layers(config: Config, default: tuple[bool, ...]) -> tuple[bool, ...]:
    """Which layers have the sliding window, by the config's `layer_types` if it has them."""
    if "layer_types" not in config:
        return default
    kinds = config.choices("layer_types", ("full_attention", "sliding_attention"))
    return tuple(kind == "sliding_attention" for kind in kinds)
