"""Multi-head latent attention (DeepSeek-V2, arXiv:2405.04434), in its absorbed form.

A token's keys and values are, for all heads, linear maps of one short vector, its latent. The cache
holds only that and a rotary key which the heads share. So the keys' map is applied to the queries,
all heads attend to the one cached row, and the values' map is applied to what they gather.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufSources, GgufTensor, fused_tensor
from tokenmill.ir.naming import Naming, fused
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.attention import Attention, AttentionStyle
from tokenmill.ir.ops.concatenate import Concatenate
from tokenmill.ir.ops.grouped_linear import GroupedLinear
from tokenmill.ir.ops.rope import Rope
from tokenmill.models import deepseek_moe
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions
from tokenmill.models.deepseek_moe import DeepseekMoe, experts_from_gguf, read_amount
from tokenmill.models.rope import rope_settings

INNER_EPSILON = 1e-6
"""Of the norms within attention, whatever the config gives the others."""
_KEY_MAP, _VALUE_MAP = "self_attn.k_b_proj", "self_attn.v_b_proj"
_LARGEST_HEAD = 8192
# Files from before llama.cpp had keys for them: the groups and the chosen groups of DeepSeek-V2
# and V3, by their numbers of layers and experts.
_UNSTATED_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}


@dataclass(frozen=True)
class LatentShape:
    heads: int
    query_rank: int
    """0 where the queries come straight from the hidden state."""
    latent: int
    plain: int
    """The part of a query or key head that RoPE leaves alone."""
    rotary: int
    value: int

    @staticmethod
    def of(config: Config) -> "LatentShape":
        shape = LatentShape(
            heads=config.size("num_attention_heads"),
            query_rank=read_amount(config, "q_lora_rank"),
            latent=config.size("kv_lora_rank", 512),
            plain=config.size("qk_nope_head_dim", 128),
            rotary=config.size("qk_rope_head_dim", 64),
            value=config.size("v_head_dim", 128),
        )
        if max(shape.heads, shape.latent + shape.rotary, shape.plain, shape.value) > _LARGEST_HEAD:
            raise config.error(f"the number and the size of heads must be up to {_LARGEST_HEAD}")
        return shape

    @property
    def map_widths(self) -> dict[str, int]:
        """The rows of kv_b_proj that make keys, and those that make values."""
        return {_KEY_MAP: self.heads * self.plain, _VALUE_MAP: self.heads * self.value}


class LatentDecoder(DeepseekMoe):
    runs_mtp = True

    def read_config(self, config: Config) -> Config:
        """A head is, to RoPE, only its rotary part."""
        rotary = config.size("qk_rope_head_dim", 64)
        return super().read_config(config).with_values(head_dim=rotary, num_key_value_heads=1)

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias, is_interleaved = (
            config.flag("attention_bias", False),
            config.flag("rope_interleave", True),
        )
        sizes = LatentShape.of(config)
        return DecoderOptions(
            qkv_bias=has_bias,
            output_bias=has_bias,
            mlp_bias=config.flag("mlp_bias", False),
            positions="interleaved rope" if is_interleaved else "rope",
            attention_scale=_yarn_sharpening(config) / math.sqrt(sizes.plain + sizes.rotary),
        )

    @cached_property
    def sizes(self) -> LatentShape:
        return LatentShape.of(self.config)

    def naming(self) -> Naming:
        sizes = self.sizes
        return replace(
            super().naming(),
            fusions=fused("self_attn.kv_b_proj", sizes.map_widths, sizes.heads),
            transposed_blocks={_KEY_MAP: sizes.heads},
        )

    def token_mixer(self, x: Value, name: str, index: int) -> tuple[Value, str]:
        name, sizes, trace = f"{name}.self_attn", self.sizes, self.trace
        widths = {"q_a_proj": sizes.query_rank} if sizes.query_rank else {}
        widths["kv_a_proj_with_mqa"] = sizes.latent + sizes.rotary
        *low_rank, compressed = self.projections(x, name, widths, self.options.qkv_bias)
        source = self._inner_norm(low_rank[0], f"{name}.q_a_layernorm") if low_rank else x
        layer = f"{name}.q_b_proj" if low_rank else f"{name}.q_proj"
        queries = self.linear(source, layer, sizes.heads * (sizes.plain + sizes.rotary))
        key_map = trace.weight({f"{name}.k_b_proj.weight": sizes.heads * sizes.latent}, sizes.plain)
        queries = trace.emit(GroupedLinear(queries, key_map, sizes.heads, passed=sizes.rotary))

        latent, rotary_key = compressed.split(sizes.latent, sizes.rotary)
        latent = self._inner_norm(latent, f"{name}.kv_a_layernorm")
        keys = trace.emit(Concatenate(latent, rotary_key))

        chosen = self.chosen_places(x, source, name, index)
        style = self.attention_style(is_sliding=False)
        queries, keys = self._rotated(queries), self._rotated(keys)
        is_cached = self.pooling is None
        gathered = trace.emit(Attention(queries, keys, None, 1, style, is_cached, chosen))
        value_map = trace.weight(
            {f"{name}.v_b_proj.weight": sizes.heads * sizes.value}, sizes.latent
        )
        return trace.emit(GroupedLinear(gathered, value_map, sizes.heads)), f"{name}.o_proj"

    def chosen_places(self, x: Value, query_source: Value, name: str, index: int) -> Value | None:
        """The places that each token attends to, where attention is sparse."""
        return None

    def attention_style(self, is_sliding: bool) -> AttentionStyle:
        return replace(
            super().attention_style(is_sliding),
            head_size=self.sizes.latent + self.sizes.rotary,
            value_size=self.sizes.latent,
            values_in_keys=True,
        )

    def _inner_norm(self, x: Value, name: str) -> Value:
        weight = self.vector(f"{name}.weight", x.width)
        return self.trace.norm(x, x.width, INNER_EPSILON, weight=weight)

    def _rotated(self, heads: Value) -> Value:
        latent, is_interleaved = self.sizes.latent, self.options.positions == "interleaved rope"
        size, rotation = latent + self.sizes.rotary, self.rotation(is_sliding=False)
        return self.trace.emit(Rope(heads, rotation, size, is_interleaved, offset=latent))


def _yarn_sharpening(config: Config) -> float:
    """The factor on whole scores. YaRN's usual factor reaches only their rotary part."""
    kind, settings, _ = rope_settings(config)
    if kind == "default" or not settings.values.get("mscale_all_dim"):
        return 1.0
    factor = max(1, settings.number("factor"))
    return (1 + 0.1 * settings.number("mscale_all_dim") * math.log(factor)) ** 2


def latent_from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    """Newer files describe the absorbed heads, and have further keys for those of the source."""
    keys = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    sizes = {key: header.metadata.get(key) for key in keys}
    sizes |= {key: own for key in keys[:2] if (own := header.metadata.get(f"{key}_mla"))}
    key_size, value_size, rotary = map(Config(sizes, "The GGUF file").size, keys)
    found = experts_from_gguf(header, config) | {
        "qk_nope_head_dim": key_size - rotary,
        "qk_rope_head_dim": rotary,
        "v_head_dim": value_size,
        "partial_rotary_factor": 1,
    }
    if "expert_group_count" not in header.metadata:
        for counts, groups in _UNSTATED_GROUPS.items():
            if counts == (config["num_hidden_layers"], found["num_experts"]):
                found["n_group"], found["topk_group"] = groups
    scaling = config["rope_scaling"] or {}
    if isinstance(tenth := scaling.get("mscale_all_dim"), float):
        # The converter keeps a tenth of mscale_all_dim, and mscale equals it in every release.
        found["rope_scaling"] = scaling | dict.fromkeys(("mscale", "mscale_all_dim"), 10 * tenth)
    return found


def _gguf_sources(config: Mapping[str, Any]) -> GgufSources:
    """Files from before April 2025 hold kv_b_proj as it is, and later ones its two halves."""
    sizes = LatentShape.of(Config(config, "The GGUF file"))
    key_map, value_map = f"{_KEY_MAP}.weight", f"{_VALUE_MAP}.weight"
    widths = dict(zip((key_map, value_map), sizes.map_widths.values(), strict=True))
    joined = fused_tensor("attn_kv_b.weight", widths, sizes.heads)
    joined[key_map] = replace(joined[key_map], transposed_blocks=sizes.heads)
    return {
        key_map: GgufTensor("attn_k_b.weight"),
        value_map: GgufTensor("attn_v_b.weight"),
    }, joined


GGUF = replace(
    deepseek_moe.GGUF,
    architecture="deepseek2",
    keys={"q_lora_rank": "attention.q_lora_rank", "kv_lora_rank": "attention.kv_lora_rank"},
    config=latent_from_gguf,
    tensors={
        **deepseek_moe.GGUF.tensors,
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    },
    sources=_gguf_sources,
)
