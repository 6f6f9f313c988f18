"""RWKV-6, or Finch (arXiv:2404.05892), whose token shift and decay depend on the input."""

from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout, GgufSources, fused_tensor
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.models.families.rwkv5 import Rwkv5
from tokenmill.models.family import Family

_LETTERS = {"decay": "w", "key": "k", "value": "v", "receptance": "r", "gate": "g"}
# From this hidden size on, the low-rank layers have twice the rank. No config.json says so.
_WIDE_MODEL = 4096


class Rwkv6(Rwkv5):
    def naming(self) -> Naming:
        return Naming(transposed=r"_w[12](\[\d\])?$")

    def token_shift(self, x: Value, previous: Value, name: str, role: str) -> Value:
        return self.lerp(x, previous, self.constant(f"{name}.time_maa_{_LETTERS.get(role, role)}"))

    def time_inputs(self, x: Value, previous: Value, name: str) -> tuple[dict[str, Value], Value]:
        trace, config = self.trace, self.config
        rank = config.size("time_mix_extra_dim", 64 if self.hidden >= _WIDE_MODEL else 32)
        decay_rank = config.size("time_decay_extra_dim", 2 * rank)

        def product(value: Value, weight: str, width: int) -> Value:
            matrix = trace.weight({f"{name}.{weight}": width}, value.width, "exact")
            return trace.linear(value, matrix)

        shifted = self.token_shift(x, previous, name, "x")
        low_rank = product(shifted, "time_maa_w1", len(_LETTERS) * rank)
        parts = trace.activate(low_rank, "tanh").split(*[rank] * len(_LETTERS))
        inputs = {}
        for index, (role, letter) in enumerate(_LETTERS.items()):
            change = product(parts[index], f"time_maa_w2[{index}]", self.hidden)
            share = trace.add(self.constant(f"{name}.time_maa_{letter}"), change)
            inputs[role] = self.lerp(x, previous, share)
        low_rank = trace.activate(product(inputs.pop("decay"), "time_decay_w1", decay_rank), "tanh")
        change = product(low_rank, "time_decay_w2", self.hidden)
        return inputs, trace.add(self.constant(f"{name}.time_decay"), change)


def from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "head_size": config["head_dim"],
        "layer_norm_epsilon": config.get("rms_norm_eps"),
        "rms_norm_eps": None,
        "context_length": config.get("max_position_embeddings"),
        "halved_every": header.metadata.get("rescale_every_n_layers") or None,
    }


def _gguf_sources(config: Mapping[str, Any]) -> GgufSources:
    """The first files have a tensor for each blend, and later ones stack them."""
    hidden, letters = config["hidden_size"], _LETTERS.values()
    blends = {f"attention.time_maa_{letter}": hidden for letter in letters}
    changes = {f"attention.time_maa_w2[{index}]": hidden for index in range(len(letters))}
    return [
        fused_tensor("time_mix_lerp_fused.weight", blends),
        fused_tensor("time_mix_w2.weight", changes),
    ]


TENSORS = {
    "rwkv.embeddings": "token_embd",
    "rwkv.blocks.0.pre_ln.weight": "token_embd_norm.weight",
    "rwkv.blocks.0.pre_ln.bias": "token_embd_norm.bias",
    "rwkv.ln_out": "output_norm",
    "head": "output",
    "ln1": "attn_norm",
    "ln2": "attn_norm_2",
    "attention.ln_x": "time_mix_ln",
    **{f"attention.{own}": f"time_mix_{own}" for own in (*_LETTERS, "output") if own != "decay"},
    **{f"feed_forward.{own}": f"channel_mix_{own}" for own in ("key", "value", "receptance")},
}
"""From the names that the RWKV models share to GGUF's."""
_OWN_TENSORS = {
    **{f"attention.time_maa_{own}": f"time_mix_lerp_{own}.weight" for own in "xwkvrg"},
    **{f"feed_forward.time_maa_{own}": f"channel_mix_lerp_{own}.weight" for own in "kr"},
    "attention.time_maa_w1": "time_mix_w1.weight",
    "attention.time_faaaa": "time_mix_first.weight",
    "attention.time_decay": "time_mix_decay.weight",
    "attention.time_decay_w1": "time_mix_decay_w1.weight",
    "attention.time_decay_w2": "time_mix_decay_w2.weight",
}

FAMILY = Family(
    Rwkv6,
    model_types=("rwkv6",),
    gguf=GgufLayout(
        "rwkv6",
        keys={
            "head_dim": "wkv.head_size",
            "time_mix_extra_dim": "time_mix_extra_dim",
            "time_decay_extra_dim": "time_decay_extra_dim",
        },
        config=from_gguf,
        tensors=TENSORS | _OWN_TENSORS,
        sources=_gguf_sources,
        fixed_keys={"token_shift_count": 2},
    ),
)
