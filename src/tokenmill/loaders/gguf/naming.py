"""Between the weights of a plan and the tensors of GGUF."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_OUTER = {
    "model.embed_tokens": "token_embd",
    "model.embed_positions": "position_embd",
    "model.embed_norm": "token_embd_norm",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_IN_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "attention_output_norm": "post_attention_norm",
    "mlp_output_norm": "post_ffw_norm",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{
        f"mlp.{owner}{layer}_proj": f"ffn_{layer}{suffix}"
        for owner, suffix in (("", ""), ("experts.", "_exps"), ("shared_expert.", "_shexp"))
        for layer in ("gate", "up", "down")
    },
}
_LAYER = re.compile(r"model\.layers\.(?P<index>\d+)\.(?P<part>.+)")
_MEMBER = re.compile(r"\.(\d+)")
_INTERLEAVED_HEADS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}
_INTERLEAVING_FAMILIES = ("llama", "mistral", "mixtral", "baichuan", "internlm2")


def stored_name(name: str) -> tuple[str, int | None]:
    """The tensor, and the place in it where it is a stack, as of experts."""
    module, _, kind = name.rpartition(".")
    if (layer := _LAYER.fullmatch(module)) is None:
        return f"{_OUTER.get(module, module)}.{kind}", None
    member, part = _MEMBER.search(layer["part"]), _MEMBER.sub("", layer["part"])
    tensor = f"blk.{layer['index']}.{_IN_LAYER.get(part, part)}.{kind}"
    return tensor, int(member[1]) if member else None


def stored_rows(config: Mapping[str, Any], tensor: str, rows: int) -> NDArray[np.intp]:
    """Where each row stands in a tensor. Llama's files rotate neighbours, and not halves."""
    key = _INTERLEAVED_HEADS.get(tensor.split(".")[-2])
    if key is None or config["model_type"] not in _INTERLEAVING_FAMILIES:
        return np.arange(rows)
    heads = config.get(key) or config["num_attention_heads"]
    return np.arange(rows).reshape(heads, -1, 2).transpose(0, 2, 1).ravel()
