"""How GGUF files hold the models with Gated DeltaNet: Qwen3-Next, Qwen3.5 and their successors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tokenmill.contracts.layouts import (
    GgufHeader,
    GgufLayout,
    GgufSources,
    GgufTensor,
    fused_tensor,
)
from tokenmill.ir.splitting import Columns, columns_of
from tokenmill.models.config import Config
from tokenmill.models.decoder import Shape
from tokenmill.models.qwen_vision_gguf import sections_from_gguf

_KEYS = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "norm_topk_prob": "norm_top_k_prob",  # Only Ollama writes it.
}
_VALUE_SIZES = ("ssm.inner_size", "ssm.time_step_rank")
_WITHOUT_EFFECT = (
    # The tensors show which layers are recurrent.
    *("full_attention_interval", "attention.recurrent_layers"),
    # These are the same in every vision model.
    *("rope.mrope_interleaved", "image_token_id", "vision_start_token_id", "vision_end_token_id"),
)
# It bounds the lists of rows, which are made before any tensor is checked.
_MOST_KERNEL_VALUES = 2**20

Table = dict[str, GgufTensor]


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    sizes = Config({key: header.metadata.get(key) for key in _VALUE_SIZES}, "The GGUF file")
    inner, heads = map(sizes.size, _VALUE_SIZES)
    # Qwen3-Next is known by this tensor, since Ollama also files it under Qwen3.5's architecture.
    is_next = any(header.layers_with("ssm_ba.weight"))
    kinds = header.layers_with("ssm_a")
    return sections_from_gguf(header) | {
        "linear_value_head_dim": inner // heads,
        "layer_types": ["linear_attention" if found else "full_attention" for found in kinds],
        "tiles_value_heads": header.metadata.get("ssm.v_head_reordered", not is_next),
    }


def gguf_sources(values: Mapping[str, Any]) -> GgufSources:
    config = Config(values, "The GGUF file")
    return [*_attention_sources(config), *_delta_net_sources(config)]


def _attention_sources(config: Config) -> list[Table]:
    """Each head's queries and its output gate lie side by side, before any keys and values."""
    shape = Shape.of(config)
    queries, keys, _ = shape.qkv.values()
    halves = dict.fromkeys(("self_attn.q_proj.weight", "self_attn.query_gate.weight"), queries)
    apart = fused_tensor("attn_q.weight", halves, shape.heads)
    widths = {"both": 2 * queries, "self_attn.k_proj.weight": keys, "self_attn.v_proj.weight": keys}
    together = fused_tensor("attn_qkv.weight", widths)
    both = together.pop("both")
    together |= {name: replace(both, rows=source.rows) for name, source in apart.items()}
    alone = {f"self_attn.{kind}_proj.weight": GgufTensor(f"attn_{kind}.weight") for kind in "kv"}
    return [apart | alone, together]


def _delta_net_sources(config: Config) -> list[Table]:
    groups, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    size, taps = config.size("linear_value_head_dim"), config.size("linear_conv_kernel_dim")
    keys, values = groups * config.size("linear_key_head_dim"), heads * size
    if (count := (2 * keys + values) * taps) > _MOST_KERNEL_VALUES:
        raise config.error(f"a convolution has {count} weights; the limit is {_MOST_KERNEL_VALUES}")
    if heads % groups:
        raise config.error("the sizes of the linear attention do not fit each other")
    # transformers keeps the value heads of one key head together. For Qwen3.5 the converter puts
    # the first of each group first, then the second, and so on.
    is_tiled = config.flag("tiles_value_heads", True) and 1 < groups < heads
    places = np.arange(heads).reshape(-1, groups if is_tiled else 1).T.ravel()
    value_places = columns_of(places, size)
    channels = np.concatenate([np.arange(2 * keys), 2 * keys + value_places])

    def projections(tensor: str, **parts: Columns) -> Table:
        """Each part has the places of its rows, counted from its own first row."""
        total, first, table = sum(map(len, parts.values())), 0, {}
        for part, rows in parts.items():
            source = GgufTensor(f"{tensor}.weight", (first + rows).tolist(), total)
            table[f"linear_attn.in_proj_{part}.weight"] = source
            first += len(rows)
        return table

    def by_key_head(tensor: str, **widths: int) -> Table:
        named = {f"linear_attn.in_proj_{part}.weight": width for part, width in widths.items()}
        return fused_tensor(f"{tensor}.weight", named, groups)

    qkv = {"q": np.arange(keys), "k": np.arange(keys), "v": value_places}
    usual = {
        **projections("attn_qkv", **qkv),
        **projections("attn_gate", z=value_places),
        **projections("ssm_beta", b=places),
        **projections("ssm_alpha", a=places),
        "linear_attn.conv1d.weight": GgufTensor(
            "ssm_conv1d.weight", columns_of(channels, taps).tolist()
        ),
        "linear_attn.dt_bias": GgufTensor("ssm_dt.bias", places.tolist()),
        "linear_attn.A_log": GgufTensor("ssm_a", places.tolist(), is_negative_exp=True),
        # A block of a K-quant spans two heads, so the inputs are reordered in place of the weights.
        "linear_attn.out_proj.weight": GgufTensor(
            "ssm_out.weight", columns=value_places.tolist() if is_tiled else None
        ),
    }
    newer = projections("attn_qkv_gate", **qkv, z=value_places)
    newer |= projections("ssm_beta_alpha", b=places, a=places)
    of_next = by_key_head("ssm_ba", b=heads, a=heads)
    of_next |= by_key_head("ssm_in", q=keys, k=keys, v=values, z=values)
    of_ollama = {"linear_attn.dt_bias": GgufTensor("ssm_dt", places.tolist())}
    return [usual, newer, of_next, of_ollama]


GGUF = GgufLayout(
    "qwen3next",
    keys=_KEYS,
    config=_from_gguf,
    tensors={"post_attention_layernorm": "post_attention_norm", "linear_attn.norm": "ssm_norm"},
    sources=gguf_sources,
    accepted_keys=_WITHOUT_EFFECT,
)
