"""Draft heads, which guess tokens from a target model's hidden states for speculative decoding.

They are EAGLE (arXiv:2401.15077), EAGLE-3 (arXiv:2503.01840), Medusa (arXiv:2401.10774), and the
head for multi-token prediction (MTP, arXiv:2412.19437) that some models come with.
"""

from dataclasses import dataclass

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Program, Value
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.tracer import Tracer
from tokenmill.ir.weights import WeightSpecs
from tokenmill.models.config import Config, Tap
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.layers import Layers, NormStyle, read_count

_EMBEDDING = "embed_tokens.weight"


@dataclass(frozen=True)
class DraftHead:
    plan: ModelPlan
    """Its "main" program takes the batch's features, and gives logits."""
    own_weights: WeightSpecs
    """The plan's other weights are the target's, under the same names."""


def taps_of(kind: str, config: Config) -> tuple[Tap, ...]:
    """The target's hidden states that the head reads."""
    if kind != "eagle3":
        return ("final",)
    key = "eagle_aux_hidden_state_layer_ids"
    layers = config.section("eagle_config").values.get(key)
    if layers is None:
        return (2, "middle", -3)
    is_listed = isinstance(layers, list) and layers
    if not is_listed or not all(type(layer) is int and layer >= 0 for layer in layers):
        raise config.error(f"{key} must be a list of layers, not {layers!r}")
    return tuple(layer + 1 for layer in layers)  # The config names layers by their outputs.


def plan_head(kind: str, config: Config, target: ModelPlan) -> DraftHead:
    width = target.programs["main"].taps[0].width
    for key, wanted in (("hidden_size", width), ("vocab_size", target.vocabulary_size)):
        if (own := config.size(key, wanted)) != wanted:
            raise config.error(
                f"{key} is {own}, but the model's is {wanted}. Use a head made for this model"
            )
    config = config.with_defaults(
        hidden_size=width, vocab_size=target.vocabulary_size, max_position_embeddings=2048
    )
    if kind == "medusa":
        return _medusa(config, target)
    return (_Eagle3 if kind == "eagle3" else _Eagle)(config, target).plan_head()


def plan_mtp(model: Decoder, target: ModelPlan) -> DraftHead:
    """One more of the model's layers, with the features and the programs of an EAGLE head.

    `model` has traced nothing yet. DeepSeek's and GLM's checkpoints store the embedding and the
    output head again for this layer, but share them with the model, so those copies are not read.
    """
    trace, hidden, index = model.trace, model.shape.hidden, model.shape.layers
    name = f"model.layers.{index}"
    gains = trace.weight({f"{name}.{norm}.weight": hidden for norm in ("enorm", "hnorm")})
    normed = trace.norm(trace.features(2 * hidden), hidden, model.norms.epsilon, weight=gains)
    x = model.layer(model.linear(normed, f"{name}.eh_proj", hidden), index)
    x = model.norm(x, f"{name}.shared_head.norm")
    main = trace.program(_target_logits(trace, target, x), {"hidden": x})
    programs = {"main": main, "embed": _lookup(trace, _target_embedding(trace, target))}
    window, size = target.context_window, target.vocabulary_size
    return _head_of(ModelPlan(programs, trace.weights, tuple(trace.state), window, size), target)


def _borrow(trace: Tracer, target: ModelPlan, name: str) -> str:
    trace.weights[name] = target.weights[name]
    return name


def _head_of(plan: ModelPlan, target: ModelPlan) -> DraftHead:
    """A weight of the head may have the name of one of the target's, and is then still its own."""
    own = {n: spec for n, spec in plan.weights.items() if spec is not target.weights.get(n)}
    return DraftHead(plan, own)


def _target_embedding(trace: Tracer, target: ModelPlan) -> str:
    tables = (op.table for op in target.programs["main"].ops if isinstance(op, Embed))
    return _borrow(trace, target, str(next(tables)))


def _target_logits(trace: Tracer, target: ModelPlan, x: Value) -> Value:
    products = [op for op in target.programs["main"].ops if isinstance(op, Linear)]
    head = next(op for op in reversed(products) if op.out.width == target.vocabulary_size)
    bias = head.bias and _borrow(trace, target, head.bias)
    return trace.linear(x, _borrow(trace, target, head.weight), bias)


def _lookup(trace: Tracer, table: str) -> Program:
    return trace.program(trace.output_rows(trace.embed(table)))


class _Eagle(Decoder):
    """The features are a token's embedding, which "embed" gives, beside a hidden state."""

    def __init__(self, config: Config, target: ModelPlan) -> None:
        self._stored = config.overrides.stored_tensors
        self._target = target
        super().__init__(config)

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(qkv_bias="layers.0.self_attn.q_proj.bias" in self._stored)

    def plan_head(self) -> DraftHead:
        trace = self.trace
        programs = self._trace_layers()
        programs["embed"] = _lookup(trace, self._embedding())
        naming = Naming(ignored=(r"rotary_emb\.inv_freq$", r"^(d2t|t2d)$"))
        size = programs["main"].result.width
        plan = ModelPlan(programs, trace.weights, tuple(trace.state), self.window, size, naming)
        return _head_of(plan, self._target)

    def _trace_layers(self) -> dict[str, Program]:
        trace, hidden = self.trace, self.shape.hidden
        x = self.linear(trace.features(2 * hidden), "fc", hidden, "fc.bias" in self._stored)
        for index in range(self.shape.layers):
            name = f"layers.{index}"
            normed = self.norm(x, f"{name}.input_layernorm") if index else x
            x = self._finish_layer(x, normed, name, is_last=index + 1 == self.shape.layers)
        return {"main": trace.program(_target_logits(trace, self._target, x), {"hidden": x})}

    def _finish_layer(self, x: Value, normed: Value, name: str, is_last: bool) -> Value:
        trace = self.trace
        attended, output_layer = self.token_mixer(normed, name, 0)
        if is_last:
            x, attended = trace.output_rows(x), trace.output_rows(attended)
        x = trace.add(x, self.linear(attended, output_layer, x.width))
        normed = self.norm(x, f"{name}.post_attention_layernorm")
        return trace.add(x, self.mlp(normed, f"{name}.mlp", 0))

    def _embedding(self) -> str:
        """The head's own table if it stores one, or else the target's."""
        if _EMBEDDING in self._stored:
            rows = {_EMBEDDING: self.vocabulary_size}
            return self.trace.weight(rows, self.shape.hidden, "vocabulary")
        return _target_embedding(self.trace, self._target)


class _Eagle3(_Eagle):
    """One layer with its own output head. "fuse" makes one hidden state of the target's three."""

    def _trace_layers(self) -> dict[str, Program]:
        trace, hidden, name = self.trace, self.shape.hidden, "layers.0"
        self.config.refuse("num_hidden_layers", unless=1)
        self.config.refuse("norm_before_residual", unless=False)
        features = trace.features(2 * hidden)
        weights = trace.weight(
            {f"{name}.{norm}.weight": hidden for norm in ("input_layernorm", "hidden_norm")}
        )
        normed = trace.norm(features, hidden, self.norms.epsilon, weight=weights)
        x = self._finish_layer(features.split(hidden, hidden)[1], normed, name, is_last=True)
        size = self.config.size("draft_vocab_size", self.vocabulary_size)
        logits = self.linear(self.norm(x, "norm"), "lm_head", size, role="vocabulary")
        main = trace.program(logits, {"hidden": x})
        states = trace.features(sum(tap.width for tap in self._target.programs["main"].taps))
        fuse = trace.program(self.linear(trace.output_rows(states), "fc", hidden))
        return {"main": main, "fuse": fuse}


def _medusa(config: Config, target: ModelPlan) -> DraftHead:
    """A program for each head, in order of depth: from [rows, hidden] to [rows, vocabulary]."""
    layers = Layers(config, NormStyle(0))
    trace, size = layers.trace, target.vocabulary_size
    blocks = read_count(config, "medusa_num_layers", 1)

    def head(name: str) -> Program:
        x = trace.output_rows(trace.features(config.size("hidden_size")))
        for block in range(blocks):
            inner = layers.linear(x, f"{name}.{block}.linear", x.width, has_bias=True)
            x = trace.add(x, trace.activate(inner, "silu"))
        return trace.program(layers.linear(x, f"{name}.{blocks}", size, role="vocabulary"))

    programs = {"main": head("medusa_head.0")}
    # The authors' configs often count fewer heads than their files hold.
    while f"medusa_head.{len(programs)}.{blocks}.weight" in config.overrides.stored_tensors:
        name = f"medusa_head.{len(programs)}"
        programs[name] = head(name)
    plan = ModelPlan(programs, trace.weights, (), target.context_window, size)
    return DraftHead(plan, plan.weights)
