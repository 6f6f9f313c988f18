"""RWKV-7, or Goose (arXiv:2503.14456), as flash-linear-attention saves it."""

import math

from tokenmill.contracts.layouts import GgufLayout, fused_tensor
from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.ops import Activation, Value
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.recurrence import Recurrence
from tokenmill.ir.ops.sum_groups import SumGroups
from tokenmill.models.config import Config
from tokenmill.models.families import rwkv6
from tokenmill.models.families.rwkv5 import Rwkv5
from tokenmill.models.family import Family

_LETTERS = "rwkvag"
_RANKS = {"w": ("decay", 64), "a": ("a", 64), "v": ("v", 16), "g": ("gate", 128)}
_ALIASES = {
    r"^model\.embeddings\.": "rwkv.embeddings.",
    r"^model\.layers\.": "rwkv.blocks.",
    r"^model\.norm\.": "rwkv.ln_out.",
    r"^lm_head\.": "head.",
    r"\.pre_norm\.": ".pre_ln.",
    r"\.attn_norm\.": ".ln1.",
    r"\.ffn_norm\.": ".ln2.",
    r"\.attn\.": ".attention.",
    r"\.ffn\.": ".feed_forward.",
    r"\.g_norm\.": ".ln_x.",
    r"\.r_proj\.": ".receptance.",
    r"\.k_proj\.": ".key.",
    r"\.v_proj\.": ".value.",
    r"\.o_proj\.": ".output.",
    r"_lora\.lora\.0\.": "_down.",
    r"_lora\.lora\.2\.": "_up.",
}


class Rwkv7(Rwkv5):
    def __init__(self, config: Config) -> None:
        hidden = config.size("hidden_size")
        for key, value in (("norm_first", True), ("norm_bias", True), ("hidden_act", "sqrelu")):
            config.refuse(key, unless=value)
        config.refuse("attn", unless=None)
        config.refuse("tie_word_embeddings", unless=False)
        if config.values.get("value_dim") != [hidden] * config.size("num_hidden_layers"):
            config.refuse("value_dim", unless=hidden)
        if "head_dim" not in config and "num_heads" in config:
            config = config.with_values(head_dim=hidden // config.size("num_heads"))
        config = config.with_aliases(
            head_size="head_dim",
            layer_norm_epsilon="norm_eps",
            context_length="max_position_embeddings",
        )
        width = -(-int(hidden * config.number("hidden_ratio", 4)) // 32) * 32
        super().__init__(config.with_defaults(intermediate_size=width))
        self._first_values: Value | None = None

    def naming(self) -> Naming:
        # The first checkpoints keep the six blends in one tensor.
        is_fused = "model.layers.0.attn.x_x" in self.config.overrides.stored_tensors
        blends = fused("attention.x_x", _blend_widths(self.hidden)) if is_fused else {}
        # The converter gives the first layer a value residual that nothing uses.
        unused = (r"^blk\.0\.time_mix_v\d", r"^rwkv\.blocks\.0\.attention\.v_(down|up)\.")
        return Naming(fusions=blends, aliases=_ALIASES, ignored=unused)

    def time_mix(self, x: Value, name: str) -> Value:
        trace, hidden, size = self.trace, self.hidden, self.head_size
        previous = trace.emit(Convolve(x))
        inputs = {letter: self.token_shift(x, previous, name, letter) for letter in _LETTERS}
        receptance = self.linear(inputs["r"], f"{name}.receptance", hidden)
        keys = self.linear(inputs["k"], f"{name}.key", hidden)
        values = self.linear(inputs["v"], f"{name}.value", hidden)
        if self._first_values is None:
            self._first_values = values
        else:
            share = trace.activate(self._low_rank(inputs["v"], name, "v"), "sigmoid")
            values = self.lerp(values, self._first_values, share)
        rate = trace.activate(self._low_rank(inputs["w"], name, "w", "tanh"), "sigmoid")
        decay = trace.activate(rate, "exp", before=-math.exp(-0.5))
        strength = trace.activate(self._low_rank(inputs["a"], name, "a"), "sigmoid")

        removal = trace.multiply(keys, self.constant(f"{name}.k_k"))
        removal = trace.scale(trace.norm(removal, size, 1e-24 / size), size**-0.5)  # Unit length.
        keys = self.lerp(keys, trace.multiply(keys, strength), self.constant(f"{name}.k_a"))
        output = trace.emit(
            Recurrence(receptance, keys, values, decay, size, size, strength, removal=removal)
        )
        matches = trace.multiply(trace.multiply(receptance, keys), self.constant(f"{name}.r_k"))
        bonus = trace.multiply(values, trace.emit(SumGroups(matches, size)))
        output = trace.add(self.group_norm(output, name, size * self.norms.epsilon), bonus)
        gate = self._low_rank(inputs["g"], name, "g", "sigmoid")
        return self.linear(trace.multiply(output, gate), f"{name}.output", hidden)

    def channel_mix(self, x: Value, name: str) -> Value:
        shifted = self.token_shift(x, self.trace.emit(Convolve(x)), name, "k")
        keys = self.linear(shifted, f"{name}.key", self.config.size("intermediate_size"))
        return self.linear(self.trace.activate(keys, "relu_squared"), f"{name}.value", self.hidden)

    def token_shift(self, x: Value, previous: Value, name: str, role: str) -> Value:
        return self.lerp(x, previous, self.constant(f"{name}.x_{role}"))

    def _low_rank(
        self, x: Value, name: str, letter: str, function: Activation | None = None
    ) -> Value:
        """up(function(down(x))). All but the gate's have a bias."""
        key, default = _RANKS[letter]
        rank = self.config.size(f"{key}_low_rank_dim", default)
        narrow = self.linear(x, f"{name}.{letter}_down", rank, role="exact")
        if function is not None:
            narrow = self.trace.activate(narrow, function)
        return self.linear(narrow, f"{name}.{letter}_up", self.hidden, letter != "g", "exact")


def _blend_widths(hidden: int) -> dict[str, int]:
    return {f"attention.x_{letter}": hidden for letter in _LETTERS}


FAMILY = Family(
    Rwkv7,
    model_types=("rwkv7",),
    gguf=GgufLayout(
        "rwkv7",
        keys={
            "head_dim": "wkv.head_size",
            "decay_low_rank_dim": "attention.decay_lora_rank",
            "a_low_rank_dim": "attention.iclr_lora_rank",
            "v_low_rank_dim": "attention.value_residual_mix_lora_rank",
            "gate_low_rank_dim": "attention.gate_lora_rank",
        },
        config=rwkv6.from_gguf,
        tensors={
            **rwkv6.TENSORS,
            **{f"attention.{letter}_down": f"time_mix_{letter}1" for letter in _RANKS},
            **{f"attention.{letter}_up": f"time_mix_{letter}2" for letter in _RANKS},
            **{f"attention.{letter}_up.bias": f"time_mix_{letter}0.weight" for letter in "wav"},
            **{f"attention.{own}": f"time_mix_{own}.weight" for own in ("k_k", "k_a", "r_k")},
            "feed_forward.x_k": "channel_mix_lerp_k.weight",
        },
        sources=lambda config: [
            fused_tensor("time_mix_lerp_fused.weight", _blend_widths(config["hidden_size"]))
        ],
        fixed_keys={"token_shift_count": 2},
    ),
)
