"""Laguna: sigmoid-routed experts, and gated attention whose number of heads differs by layer."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout, GgufTensor
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.ir.ops.router import Router
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, Shape, read_sliding_layers
from tokenmill.models.family import Family
from tokenmill.models.layer_types import gguf_sizes, layer_types_from_gguf, ropes_from_gguf
from tokenmill.models.moe import read_top_k, routed_experts, router_logits

_ALIASES = {
    r"\.experts\.e_score_correction_bias$": ".gate.e_score_correction_bias",
    r"\.shared_experts\.": ".shared_expert.",
}
_ROPES = {
    "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1.0},
}
_GGUF_KEYS = {
    "moe_routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
}
_GGUF_NAMES = {
    "self_attn.g_proj": "attn_gate",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
}
_OLLAMA_TENSORS = {"self_attn.g_proj.weight": GgufTensor("attn_g.weight")}
# These repeat what the tensors or other keys say. All but the first are Ollama's.
_REPEATED_KEYS = (
    *("leading_dense_block_count", "dense_layers", "decoder_sparse_step"),
    *("attention.layer_types", "attention.gating_type", "attention.qk_norm"),
    *("rope.partial_rotary_factor", "rope.swa.partial_rotary_factor", "rope.swa.scaling.type"),
)
_FIXED_KEYS = {
    "expert_gating_func": 2,  # The sigmoid.
    "attention.sink_enabled": False,
    "rope.swa.scaling.factor": 1,
}
_PERIOD = 4


class Laguna(Decoder):
    def read_config(self, config: Config) -> Config:
        config.refuse("moe_apply_router_weight_on_input", unless=False)
        config.refuse("moe_router_score_func", unless="sigmoid")
        config.refuse("decoder_sparse_step", unless=1)
        config.refuse("norm_topk_prob", unless=True)
        config.refuse("swa_rope_parameters", unless=None)
        return config.with_aliases(num_experts="num_local_experts").with_defaults(
            head_dim=128, max_position_embeddings=131072, rope_parameters=_ROPES, sliding_window=512
        )

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("attention_bias", False)
        return DecoderOptions(
            qkv_bias=has_bias,
            output_bias=has_bias,
            sliding_layers=read_sliding_layers(config, (False,)),
            qk_norm=True,
        )

    def naming(self) -> Naming:
        return Naming(aliases=_ALIASES)

    def _for_each_layer(self, key: str, default: list[Any]) -> list[Any]:
        values = self.config.values.get(key, default)
        if not isinstance(values, list) or len(values) != self.shape.layers:
            raise self.config.error(f"{key} must be a list of {self.shape.layers} entries")
        return values

    @cached_property
    def _gates_whole_heads(self) -> bool:
        gating = self.config.values.get("gating", True)
        if gating not in (True, "per-head", "per-element"):
            raise self.config.error(f"gating {gating!r} is not supported")
        return bool(gating != "per-element")

    def token_mixer(self, x: Value, name: str, index: int) -> tuple[Value, str]:
        trace, name, usual = self.trace, f"{name}.self_attn", [self.shape.heads] * self.shape.layers
        heads = self._for_each_layer("num_attention_heads_per_layer", usual)[index]
        shape = Shape.of(self.config.with_values(num_attention_heads=heads))
        projected = self.projections(x, name, shape.qkv, self.options.qkv_bias)
        attended = self.attention(projected, name, index)
        if self._gates_whole_heads:
            gate = self.linear(x, f"{name}.g_proj", shape.heads, role="exact")
        else:
            gate = self.linear(x, f"{name}.g_proj", attended.width)
        return trace.multiply(attended, trace.activate(gate, "softplus")), f"{name}.o_proj"

    def mlp(self, x: Value, name: str, index: int) -> Value:
        trace, config = self.trace, self.config
        if self._dense_layers[index]:
            return super().mlp(x, name, index)
        logits = router_logits(self, x, name)
        if config.values.get("moe_router_logit_softcapping"):
            cap = config.number("moe_router_logit_softcapping")
            logits = trace.activate(logits, "tanh", 1 / cap, cap)
        router = Router(
            logits,
            read_top_k(self),
            scoring="sigmoid",
            normalizes=True,
            scale=config.number("moe_routed_scaling_factor", 1),
            bias=self.vector(f"{name}.gate.e_score_correction_bias", logits.width),
        )
        routed = routed_experts(self, x, name, router)
        width = config.size("shared_expert_intermediate_size")
        shared = self.gated_mlp(x, f"{name}.shared_expert", width, self.activation, has_bias=False)
        return trace.add(routed, shared)

    @cached_property
    def _dense_layers(self) -> list[bool]:
        config = self.config
        if "mlp_layer_types" in config:
            config.ignore("mlp_only_layers")
            config.choices("mlp_layer_types", ("dense", "sparse"))
            return [kind == "dense" for kind in self._for_each_layer("mlp_layer_types", [])]
        if not isinstance(listed := config.values.get("mlp_only_layers", [0]), list):
            raise config.error("mlp_only_layers must be a list")
        return [index in listed for index in range(self.shape.layers)]


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    heads = gguf_sizes(header, "attention.head_count", config["num_hidden_layers"])
    routers = (f"blk.{index}.ffn_gate_inp.weight" for index in range(len(heads)))
    gates = [header.shapes.get(f"blk.0.{name}.weight") for name in ("attn_gate", "attn_g")]
    return ropes_from_gguf(header, config, config["head_dim"]) | {
        "layer_types": layer_types_from_gguf(header, config, _PERIOD, first_full=0),
        "num_attention_heads": heads[0],
        "num_attention_heads_per_layer": heads,
        "gating": "per-head" if (heads[0], config["hidden_size"]) in gates else "per-element",
        "mlp_layer_types": ["sparse" if name in header.shapes else "dense" for name in routers],
    }


FAMILY = Family(
    Laguna,
    model_types=("laguna",),
    gguf=GgufLayout(
        "laguna",
        keys=_GGUF_KEYS,
        config=_from_gguf,
        tensors=_GGUF_NAMES,
        sources=lambda config: [_OLLAMA_TENSORS],
        accepted_keys=_REPEATED_KEYS,
        fixed_keys=_FIXED_KEYS,
    ),
)
