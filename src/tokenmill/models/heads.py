"""EAGLE, EAGLE-3 and Medusa: heads that guess tokens from a target model's hidden states."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Embed, Linear, Program, Value
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.builder import Builder, NormStyle, read_count
from tokenmill.models.config import Config, Tap
from tokenmill.models.decoder import Decoder, DecoderOptions

_EMBEDDING = "embed_tokens.weight"


@dataclass(frozen=True)
class Head:
    """Its "main" program takes features, and gives logits."""

    plan: ModelPlan
    borrowed: frozenset[str]
    """The weights that are the target's."""


def taps_of(kind: str, config: Config) -> tuple[Tap, ...]:
    """The target's states that the head reads."""
    if kind != "eagle3":
        return ("final",)
    key = "eagle_aux_hidden_state_layer_ids"
    layers = config.section("eagle_config").values.get(key)
    if layers is None:
        return (2, "middle", -3)
    is_listed = isinstance(layers, list) and layers
    if not is_listed or not all(type(layer) is int and layer >= 0 for layer in layers):
        raise config.error(f"{key} must be a list of layers, not {layers!r}")
    return tuple(layer + 1 for layer in layers)  # It names layers by their outputs.


def plan_head(kind: str, config: Config, target: ModelPlan) -> Head:
    width = target.programs["main"].taps[0].width
    for key, wanted in (("hidden_size", width), ("vocab_size", target.vocabulary_size)):
        if (own := config.size(key, wanted)) != wanted:
            raise config.error(
                f"{key} is {own}, but the model's is {wanted}. Use a head made for this model"
            )
    config = config.with_defaults(
        hidden_size=width, vocab_size=target.vocabulary_size, max_position_embeddings=2048
    )
    planners: dict[str, Callable[[], Head]] = {
        "eagle": lambda: _Eagle(config, target).first_design(),
        "eagle3": lambda: _Eagle(config, target).third_design(),
        "medusa": lambda: _medusa(config, target),
    }
    return planners[kind]()


class _Eagle(Decoder):
    """The features are a token's embedding, then a state. "embed" gives the former."""

    def __init__(self, config: Config, target: ModelPlan) -> None:
        self._stored = config.wishes.stored_tensors
        has_bias = "layers.0.self_attn.q_proj.bias" in self._stored
        super().__init__(config, DecoderOptions(qkv_bias=has_bias))
        self._target = target
        self._borrowed: set[str] = set()

    def first_design(self) -> Head:
        trace, hidden = self.trace, self.shape.hidden
        x = self.linear(trace.features(2 * hidden), "fc", hidden, "fc.bias" in self._stored)
        for index in range(self.shape.layers):
            name = f"layers.{index}"
            normed = self.norm(x, f"{name}.input_layernorm") if index else x
            x = self._finish_layer(x, normed, name, is_last=index + 1 == self.shape.layers)
        head = [op for op in self._target.programs["main"].ops if isinstance(op, Linear)]
        last = next(op for op in reversed(head) if op.out.width == self.vocabulary_size)
        logits = trace.linear(x, self._borrow(last.weight), last.bias and self._borrow(last.bias))
        return self._head({"main": trace.program(logits, (x,))})

    def third_design(self) -> Head:
        trace, hidden, name = self.trace, self.shape.hidden, "layers.0"
        self.config.refuse("num_hidden_layers", unless=1)
        self.config.refuse("norm_before_residual", unless=False)
        features = trace.features(2 * hidden)
        weights = trace.weight(
            {f"{name}.{n}.weight": hidden for n in ("input_layernorm", "hidden_norm")}
        )
        normed = trace.norm(features, hidden, self.norms.epsilon, weight=weights)
        x = self._finish_layer(features.split(hidden, hidden)[1], normed, name, is_last=True)
        size = self.config.size("draft_vocab_size", self.vocabulary_size)
        logits = self.linear(self.norm(x, "norm"), "lm_head", size, role="vocabulary")
        main = trace.program(logits, (x,))
        states = trace.features(sum(tap.width for tap in self._target.programs["main"].taps))
        fuse = trace.program(self.linear(trace.output_rows(states), "fc", hidden))
        return self._head({"main": main, "fuse": fuse})

    def _finish_layer(self, x: Value, normed: Value, name: str, is_last: bool) -> Value:
        trace = self.trace
        mixed, output_layer = self.mix(normed, name, 0)
        if is_last:
            x, mixed = trace.output_rows(x), trace.output_rows(mixed)
        x = trace.add(x, self.linear(mixed, output_layer, x.width))
        fed = self.mlp(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp", 0)
        return trace.add(x, fed)

    def _head(self, programs: dict[str, Program]) -> Head:
        trace = self.trace
        if _EMBEDDING in self._stored:
            table = trace.weight(
                {_EMBEDDING: self.vocabulary_size}, self.shape.hidden, "vocabulary"
            )
        else:
            tables = (op.table for op in self._target.programs["main"].ops if isinstance(op, Embed))
            table = self._borrow(str(next(tables)))
        programs["embed"] = trace.program(trace.output_rows(trace.embed(table)))
        naming = Naming(ignored=(r"rotary_emb\.inv_freq$", r"^(d2t|t2d)$"))
        size = programs["main"].result.width
        plan = ModelPlan(programs, trace.weights, tuple(trace.state), self.window, size, naming)
        return Head(plan, frozenset(self._borrowed))

    def _borrow(self, name: str) -> str:
        own = f"target.{name}"
        self.trace.weights[own] = replace(self._target.weights[name], copies=())
        self._borrowed.add(own)
        return own


def _medusa(config: Config, target: ModelPlan) -> Head:
    """A row's adapter chooses its head."""
    builder = Builder(config, NormStyle(0))
    trace, size = builder.trace, target.vocabulary_size
    blocks = read_count(config, "medusa_num_layers", 1)

    def head(index: int, x: Value) -> Value:
        for block in range(blocks):
            inner = builder.linear(x, f"medusa_head.{index}.{block}.linear", x.width, has_bias=True)
            x = trace.add(x, trace.activate(inner, "silu"))
        return builder.linear(x, f"medusa_head.{index}.{blocks}", size, role="vocabulary")

    # The authors' configs often count fewer heads than their files hold.
    count = 1
    while f"medusa_head.{count}.{blocks}.weight" in config.wishes.stored_tensors:
        count += 1
    states = trace.output_rows(trace.features(config.size("hidden_size")))
    heads = [trace.branch(states.width, partial(head, index)) for index in range(count)]
    main = trace.program(trace.by_adapter(states, heads))
    return Head(
        ModelPlan({"main": main}, trace.weights, (), target.context_window, size), frozenset()
    )
