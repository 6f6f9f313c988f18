"""RWKV 5 (Eagle) and 6 (Finch), under the names of their checkpoints for transformers."""

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.builder import Builder, NormStyle, read_count
from tokenmill.models.config import Config
from tokenmill.models.pooling import pooling_of

_NAMING = Naming(transposed=r"_w[12](\[\d\])?$")
_LETTERS = {"decay": "w", "key": "k", "value": "v", "receptance": "r", "gate": "g"}
_WIDE_MODEL = 4096


class _Eagle(Builder):
    def __init__(self, config: Config) -> None:
        super().__init__(config, NormStyle(config.number("layer_norm_epsilon", 1e-5), centers=True))
        self.hidden = config.size("hidden_size")
        self.head_size = config.size("head_size", 64)
        if self.hidden % self.head_size:
            raise config.error(
                f"head_size {self.head_size} does not divide hidden_size {self.hidden}"
            )

    def plan(self) -> ModelPlan:
        trace, config = self.trace, self.config
        if pooling_of(config, "last") is not None:
            raise config.error("a recurrent model cannot embed or classify")
        size = config.size("vocab_size")
        x = trace.embed(self.lookup("rwkv.embeddings", size, self.hidden, "vocabulary"))
        x = self.norm(x, "rwkv.blocks.0.pre_ln")
        for index in range(read_count(config, "num_hidden_layers")):
            name = f"rwkv.blocks.{index}"
            x = trace.add(x, self.time_mix(self.norm(x, f"{name}.ln1"), f"{name}.attention"))
            x = trace.add(x, self.channel_mix(self.norm(x, f"{name}.ln2"), f"{name}.feed_forward"))
        logits = self.linear(
            self.norm(trace.output_rows(x), "rwkv.ln_out"), "head", size, role="vocabulary"
        )
        programs, window = {"main": trace.program(logits)}, config.size("context_length", 4096)
        # The state does not grow, so a longer window costs nothing where it is asked for.
        window = max(window, config.wishes.context_window or 0)
        return ModelPlan(programs, trace.weights, tuple(trace.state), window, size, _NAMING)

    def time_mix(self, x: Value, name: str) -> Value:
        trace, hidden = self.trace, self.hidden
        inputs, decay = self.time_inputs(x, trace.previous_rows(x), name)
        projected = {
            role: self.linear(value, f"{name}.{role}", hidden) for role, value in inputs.items()
        }
        read = trace.recurrence(
            [projected[role] for role in ("receptance", "key", "value")],
            (self.head_size, self.head_size),
            trace.activate(trace.activate(decay, "exp"), "exp", before=-1),
            bonus=self.vector(f"{name}.time_faaaa", hidden),
        )
        epsilon = 1e-5 * self.config.number("head_size_divisor", 8) ** 2
        weight, bias = (self.vector(f"{name}.ln_x.{kind}", hidden) for kind in ("weight", "bias"))
        normed = trace.norm(read, self.head_size, epsilon, True, weight, bias)
        gated = trace.multiply(normed, trace.activate(projected["gate"], "silu"))
        return self.linear(gated, f"{name}.output", hidden)

    def channel_mix(self, x: Value, name: str) -> Value:
        trace, previous = self.trace, self.trace.previous_rows(x)
        width = self.config.size("intermediate_size", int(self.hidden * 3.5) // 32 * 32)
        keys = self.linear(self.blend(x, previous, name, "key"), f"{name}.key", width)
        values = self.linear(trace.activate(keys, "relu_squared"), f"{name}.value", self.hidden)
        gate = self.linear(
            self.blend(x, previous, name, "receptance"), f"{name}.receptance", self.hidden
        )
        return trace.multiply(trace.activate(gate, "sigmoid"), values)

    def time_inputs(self, x: Value, previous: Value, name: str) -> tuple[dict[str, Value], Value]:
        """The input of each projection, and the logarithm of the rate of decay."""
        inputs = {role: self.blend(x, previous, name, role) for role in _LETTERS if role != "decay"}
        return inputs, self.constant(f"{name}.time_decay")

    def blend(self, x: Value, previous: Value, name: str, role: str) -> Value:
        return self.towards(previous, x, self.constant(f"{name}.time_mix_{role}"))

    def towards(self, start: Value, end: Value, share: Value) -> Value:
        return self.trace.add(start, self.trace.multiply(self.trace.subtract(end, start), share))

    def constant(self, name: str) -> Value:
        return self.trace.constant(self.vector(name, self.hidden))


class _Finch(_Eagle):
    """Its blends and its decay depend on the input, through narrow layers."""

    def blend(self, x: Value, previous: Value, name: str, role: str) -> Value:
        return self.towards(
            x, previous, self.constant(f"{name}.time_maa_{_LETTERS.get(role, role)}")
        )

    def time_inputs(self, x: Value, previous: Value, name: str) -> tuple[dict[str, Value], Value]:
        trace, rank = self.trace, 64 if self.hidden >= _WIDE_MODEL else 32

        def through(value: Value, weight: str, width: int) -> Value:
            return trace.linear(
                value, trace.weight({f"{name}.{weight}": width}, value.width, "exact")
            )

        narrow = through(self.blend(x, previous, name, "x"), "time_maa_w1", len(_LETTERS) * rank)
        parts = trace.activate(narrow, "tanh").split(*[rank] * len(_LETTERS))
        inputs = {}
        for index, (role, letter) in enumerate(_LETTERS.items()):
            change = through(parts[index], f"time_maa_w2[{index}]", self.hidden)
            inputs[role] = self.towards(
                x, previous, trace.add(self.constant(f"{name}.time_maa_{letter}"), change)
            )
        narrow = trace.activate(through(inputs.pop("decay"), "time_decay_w1", 2 * rank), "tanh")
        change = through(narrow, "time_decay_w2", self.hidden)
        return inputs, trace.add(self.constant(f"{name}.time_decay"), change)


def plan_fifth(config: Config) -> ModelPlan:
    return _Eagle(config).plan()


def plan_sixth(config: Config) -> ModelPlan:
    return _Finch(config).plan()
