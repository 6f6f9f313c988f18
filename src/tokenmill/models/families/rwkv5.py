"""RWKV-5, or Eagle (arXiv:2404.05892), under the names of its checkpoints for transformers."""

from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.recurrence import Recurrence
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.family import Family
from tokenmill.models.layers import Layers, Model, NormStyle, read_count
from tokenmill.models.pooling import pooling_of


class Rwkv5(Layers, Model):
    def __init__(self, config: Config) -> None:
        epsilon = config.number("layer_norm_epsilon", 1e-5)
        super().__init__(config, NormStyle(epsilon, layer_norm=True))
        self.hidden = config.size("hidden_size")
        self.head_size = config.size("head_size", 64)
        if self.hidden % self.head_size:
            raise config.error(
                f"head_size {self.head_size} does not divide hidden_size {self.hidden}"
            )

    def naming(self) -> Naming:
        return Naming()

    def plan(self) -> ModelPlan:
        trace, config = self.trace, self.config
        if pooling_of(config, "last") is not None:
            raise config.error("a recurrent model cannot embed or classify")
        size = config.size("vocab_size")
        x = trace.embed(self.embedding_table("rwkv.embeddings", size, self.hidden, "vocabulary"))
        x = self.norm(x, "rwkv.blocks.0.pre_ln")
        layers = read_count(config, "num_hidden_layers")
        for index in range(layers):
            name = f"rwkv.blocks.{index}"
            # GGUF halves the output weights again every so many layers, against overflow.
            factor = 2.0 ** (index // config.size("halved_every", layers))
            mixed = self.time_mix(self.norm(x, f"{name}.ln1"), f"{name}.attention")
            x = trace.add(x, trace.scale(mixed, factor))
            mixed = self.channel_mix(self.norm(x, f"{name}.ln2"), f"{name}.feed_forward")
            x = trace.add(x, trace.scale(mixed, factor))
        x = self.norm(trace.output_rows(x), "rwkv.ln_out")
        programs = {"main": trace.program(self.linear(x, "head", size, role="vocabulary"))}
        # The state does not grow, so a longer window costs nothing where it is asked for.
        window = max(config.size("context_length", 4096), config.overrides.context_window or 0)
        return ModelPlan(programs, trace.weights, tuple(trace.state), window, size, self.naming())

    def time_mix(self, x: Value, name: str) -> Value:
        """The linear attention block, from and to [tokens, hidden]."""
        trace, hidden, size = self.trace, self.hidden, self.head_size
        inputs, log_rate = self.time_inputs(x, trace.emit(Convolve(x)), name)
        keys, values, receptance, gate = (
            self.linear(inputs[role], f"{name}.{role}", hidden)
            for role in ("key", "value", "receptance", "gate")
        )
        decay = trace.activate(trace.activate(log_rate, "exp"), "exp", before=-1)
        bonus = self.vector(f"{name}.time_faaaa", hidden)
        output = trace.emit(Recurrence(receptance, keys, values, decay, size, size, bonus=bonus))
        epsilon = 1e-5 * self.config.number("head_size_divisor", 8) ** 2
        gated = trace.multiply(self.group_norm(output, name, epsilon), trace.activate(gate, "silu"))
        return self.linear(gated, f"{name}.output", hidden)

    def group_norm(self, x: Value, name: str, epsilon: float) -> Value:
        """LayerNorm over each head, with weights for every column."""
        weight, bias = (self.vector(f"{name}.ln_x.{kind}", x.width) for kind in ("weight", "bias"))
        return self.trace.norm(x, self.head_size, epsilon, True, weight, bias)

    def channel_mix(self, x: Value, name: str) -> Value:
        """The feed-forward block, from and to [tokens, hidden]."""
        trace, previous = self.trace, self.trace.emit(Convolve(x))
        width = self.config.size("intermediate_size", int(self.hidden * 3.5) // 32 * 32)
        keys = self.linear(self.token_shift(x, previous, name, "key"), f"{name}.key", width)
        values = self.linear(trace.activate(keys, "relu_squared"), f"{name}.value", self.hidden)
        shifted = self.token_shift(x, previous, name, "receptance")
        gate = self.linear(shifted, f"{name}.receptance", self.hidden)
        return trace.multiply(trace.activate(gate, "sigmoid"), values)

    def time_inputs(self, x: Value, previous: Value, name: str) -> tuple[dict[str, Value], Value]:
        """The input of each projection, and the logarithm of the rate of decay."""
        roles = ("key", "value", "receptance", "gate")
        inputs = {role: self.token_shift(x, previous, name, role) for role in roles}
        return inputs, self.constant(f"{name}.time_decay")

    def token_shift(self, x: Value, previous: Value, name: str, role: str) -> Value:
        """A learned blend of each token's row with the previous token's, for one projection."""
        return self.lerp(previous, x, self.constant(f"{name}.time_mix_{role}"))

    def lerp(self, start: Value, end: Value, share: Value) -> Value:
        return self.trace.add(start, self.trace.multiply(self.trace.subtract(end, start), share))

    def constant(self, name: str) -> Value:
        return self.trace.constant(self.vector(name, self.hidden))


FAMILY = Family(Rwkv5, model_types=("rwkv5",))
