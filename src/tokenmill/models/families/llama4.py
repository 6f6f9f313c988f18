"""Llama 4: chunked attention with RoPE, a global layer without it in every four, and experts.

Of a checkpoint with a vision tower, only the text model is run.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.ops.position_scale import PositionScale
from tokenmill.ir.ops.router import Router
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family
from tokenmill.models.layer_types import periodic_pattern, read_rope_layers
from tokenmill.models.moe import ExpertOptions, read_top_k, routed_experts, router_logits
from tokenmill.models.text_part import TEXT_ALIASES

_CHUNK_SIZE = 8192
_GLOBAL_PERIOD = 4
_MAVERICK_EXPERTS = 128
_TOWER = r"^(model\.)?(vision_model|multi_modal_projector)\."


class Llama4(Decoder):
    def read_config(self, config: Config) -> Config:
        config = config.text_part().with_aliases(
            num_experts="num_local_experts", moe_intermediate_size="intermediate_size"
        )
        config.refuse("is_causal", unless=True)
        return config.with_defaults(
            head_dim=128,
            max_position_embeddings=131072,
            num_experts_per_tok=1,
            rms_norm_eps=1e-5,
            rope_theta=5e5,
        )

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias, layers = config.flag("attention_bias", False), self.shape.layers
        chunked_layers = rope_layers = read_rope_layers(config, layers)
        if "layer_types" in config:
            kinds = config.choices("layer_types", ("full_attention", "chunked_attention"))
            if len(kinds) < layers:
                raise config.error(f"layer_types must have {layers} entries")
            chunked_layers = tuple(kind == "chunked_attention" for kind in kinds)
        return DecoderOptions(
            qkv_bias=has_bias,
            output_bias=has_bias,
            rope_layers=rope_layers,
            sliding_layers=chunked_layers,
        )

    def naming(self) -> Naming:
        aliases = {r"\.feed_forward\.": ".mlp.", r"\.mlp\.router\.": ".mlp.gate."}
        return Naming(aliases=TEXT_ALIASES | aliases, ignored=(_TOWER,), expert_stacks="transposed")

    def attention(self, projected: list[Value], name: str, index: int) -> Value:
        queries, keys, values = projected
        if self.options.rope_layers[index]:
            queries, keys = self._rotated(queries), self._rotated(keys)
        elif self._temperature is not None:
            queries = self.trace.multiply(queries, self._temperature)
        style = self.attention_style(self.options.sliding_layers[index])
        slot = None if self.pooling else self.trace.cache_slot(self.shape.kv_heads, style)
        return self.trace.attention(queries, (keys, values), style, slot)

    def attention_style(self, is_sliding: bool) -> AttentionStyle:
        config, style = self.config, super().attention_style(is_sliding=False)
        config.ignore("attention_chunk_size", "use_qk_norm", "attn_scale", "floor_scale")
        if not is_sliding:
            return style
        size = config.size("attention_chunk_size", _CHUNK_SIZE)
        if style.window and style.window < size:
            raise config.error(f"sliding_window_size must be at least the chunk size of {size}")
        return replace(style, mask="chunk", window=size, sinks=0)

    def _rotated(self, x: Value) -> Value:
        size = self.shape.head_size
        x = self.trace.rope(x, self.rotation(is_sliding=False), size, pairs_neighbours=True)
        is_normed = self.config.flag("use_qk_norm", True)
        return self.trace.norm(x, size, self.norms.epsilon) if is_normed else x

    @cached_property
    def _temperature(self) -> Value | None:
        """The factor on the global layers' queries, traced once."""
        config = self.config
        if not config.values.get("attn_temperature_tuning", True):  # The first configs have a 4.
            return None
        period, strength = config.size("floor_scale", 8192), config.number("attn_scale", 0.1)
        return self.trace.emit(PositionScale(period, strength, offset=1))

    def mlp(self, x: Value, name: str, index: int) -> Value:
        config, function = self.config, self.activation
        if not self._has_experts(index):
            return self.gated_mlp(x, name, config.size("intermediate_size_mlp"), function, False)
        router = Router(router_logits(self, x, name), read_top_k(self), "sigmoid")
        routed = routed_experts(self, x, name, router, ExpertOptions(weighs_inputs=True))
        width = config.size("moe_intermediate_size")
        shared = self.gated_mlp(x, f"{name}.shared_expert", width, function, False)
        return self.trace.add(routed, shared)

    def _has_experts(self, index: int) -> bool:
        config = self.config
        if (listed := config.values.get("moe_layers")) is not None:
            if not isinstance(listed, list):
                raise config.error("moe_layers must be a list")
            return index in listed
        if config.values.get("interleave_moe_layer_step") == 0:  # MobileLLM-R1 has no experts.
            return False
        return (index + 1) % config.size("interleave_moe_layer_step", 1) == 0


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    """llama.cpp's converter leaves out most settings. Ollama's writes the QK-norm and the chunk."""
    metadata, layers = header.metadata, config["num_hidden_layers"]
    # A window of 0 marks MobileLLM-R1, all of whose layers are global and have RoPE.
    window = metadata.get("attention.sliding_window", _CHUNK_SIZE)
    rope_layers = periodic_pattern(layers, _GLOBAL_PERIOD) if window else (True,) * layers
    return {
        "sliding_window": None,
        "attention_chunk_size": metadata.get("attention.chunk_size") or window,
        "layer_types": None if window else ["full_attention"] * layers,
        "no_rope_layers": metadata.get("attention.rope_pattern", list(rope_layers)),
        "use_qk_norm": metadata.get("use_qk_norm", config.get("num_experts") != _MAVERICK_EXPERTS),
    }


_GGUF_KEYS = {
    "intermediate_size_mlp": "feed_forward_length",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
}

FAMILY = Family(
    Llama4,
    model_types=("llama4_text", "llama4"),
    gguf=GgufLayout(
        "llama4",
        keys=_GGUF_KEYS,
        config=_from_gguf,
        reads_rope_freqs=True,
        fixed_keys={"attention.sliding_window_pattern": _GLOBAL_PERIOD},
    ),
)
