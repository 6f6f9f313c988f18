"""The shared table from a plan's tensor names to GGUF's. A family's layout holds its exceptions.

`gguf.get_tensor_name_map` cannot be this table. It gives `post_attention_layernorm`, which is two
different norms in different families, one meaning, and knows only the architectures of its release.
"""

import re
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.layouts import GgufLayout, GgufTensor

_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.embed_positions": "position_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "score": "cls.output",
    # These are within a layer.
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "attention_output_norm": "post_attention_norm",
    "mlp_output_norm": "post_ffw_norm",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    "self_attn.o_proj": "attn_output",
    **{part: f"nextn.{part}" for part in ("enorm", "hnorm", "eh_proj")},
    "shared_head.norm": "nextn.shared_head_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{
        f"mlp.{owner}{layer}_proj": f"ffn_{layer}{suffix}"
        for owner, suffix in (("", ""), ("experts.", "_exps"), ("shared_expert.", "_shexp"))
        for layer in ("gate", "up", "down")
    },
}
_LAYER = re.compile(r"[\w.]*?\b(?:layers?|blocks)\.(?P<index>\d+)\.(?P<part>.+)")
_MEMBER = re.compile(r"\.(\d+)(?=\.)")
_HEAD_COUNTS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}


class GgufNaming:
    def __init__(self, layout: GgufLayout, config: Mapping[str, Any]) -> None:
        self.sources = layout.sources(config)
        self._modules = {**_MODULES, **layout.tensors}
        self._permutes_qk = layout.permutes_qk
        self._config = config

    def is_declared(self, name: str, stored: Container[str]) -> bool:
        """Whether the file has a tensor that the layout's `sources` give for this one."""
        return any(source.name in stored for source in self._declared(name))

    def source(self, name: str, stored: Container[str] = ()) -> tuple[GgufTensor, int | None]:
        """The file's tensor under its full name, and the index in it if it is a stack of experts.

        Of several candidates it is the first among the `stored` names, or else the very first.
        """
        # A layout may name a tensor of one layer in full, if the file keeps it outside the layers.
        prefix, part, member = ("", name, None) if name in self._modules else _parsed(name)
        module, _, kind = part.rpartition(".")
        usual = self._modules.get(part) or f"{self._modules.get(module, module)}.{kind}"
        candidates = [*self._declared(name), GgufTensor(prefix + usual)]
        return next((own for own in candidates if own.name in stored), candidates[0]), member

    def stored_name(self, name: str) -> tuple[str, int | None]:
        source, member = self.source(name)
        return source.name, member

    def permutes_rows(self, tensor: str) -> bool:
        return self._permutes_qk and _module_of(tensor) in _HEAD_COUNTS

    def stored_rows(self, tensor: str, rows: int) -> NDArray[np.intp]:
        """For each of the plan's rows, its place in the file's `tensor`."""
        if not self.permutes_rows(tensor):
            return np.arange(rows)
        key = _HEAD_COUNTS[_module_of(tensor)]
        heads = self._config.get(key) or self._config["num_attention_heads"]
        return np.arange(rows).reshape(heads, -1, 2).transpose(0, 2, 1).ravel()

    def _declared(self, name: str) -> list[GgufTensor]:
        prefix, part, _ = _parsed(name)
        found = (table[part] for table in self.sources if part in table)
        return [replace(source, name=prefix + source.name) for source in found]


def _module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0].rpartition(".")[2]


def _parsed(name: str) -> tuple[str, str, int | None]:
    """The layer's prefix in the file, the name within the layer, and the expert's number."""
    if (layer := _LAYER.fullmatch(name)) is None:
        return "", name, None
    member, part = _MEMBER.search(layer["part"]), _MEMBER.sub("", layer["part"])
    return f"blk.{layer['index']}.", part, int(member[1]) if member else None
