"""Gemma 4, whose full layers have larger heads than its sliding ones.

E2B and E4B give each layer an embedding of its own, and their later layers read the KV cache of
earlier ones. The larger models take their full layers' values from the key projection, and
26B-A4B has experts beside each MLP. `gemma4_vision.py` has the towers. Audio is not run.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout, GgufTensor
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Slot, Value
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.ops.router import Router
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, Shape, read_sliding_layers
from tokenmill.models.families.gemma2 import SANDWICH_NORMS
from tokenmill.models.family import Family
from tokenmill.models.gemma4_vision import TOWER_ALIASES, with_tower
from tokenmill.models.gemma4_vision_gguf import PROJECTOR
from tokenmill.models.layer_types import (
    gguf_size,
    gguf_sizes,
    layer_types_from_gguf,
    periodic_pattern,
    ropes_from_gguf,
)
from tokenmill.models.moe import read_top_k, routed_experts, router_logits
from tokenmill.models.rope import Rope, read_rope
from tokenmill.models.text_part import TEXT_ALIASES
from tokenmill.models.vision import sees_images, without_tower

_NAMES = SANDWICH_NORMS | {
    "layer_scalar.weight": "layer_scalar",
    "mlp.experts": "experts",
    "mlp.experts.down_proj.scale": "router.per_expert_scale",
    "mlp.gate.weight": "router.proj.weight",
    "mlp.gate.scale": "router.scale",
}
_ALIASES = TEXT_ALIASES | {
    r"\.moe\.experts\.": ".experts.",
    r"^(?=embed_tokens_per_layer|per_layer_)": "model.",  # As an embedding model is saved.
}
_GGUF_NAMES = {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
    "mlp.gate.scale": "ffn_gate_inp.scale",
    "mlp.experts.down_proj.scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
_OLLAMA_TENSORS = {"mlp.experts.down_proj.scale": GgufTensor("ffn_gate_inp.per_expert_scale")}
_GGUF_KEYS = {
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
_AUDIO = r"^(model\.)?(audio_tower|embed_audio)\."
_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
_GGUF_TABLE = "per_layer_token_embd.weight"
_PERIOD = 6


@dataclass(frozen=True)
class _Stored:
    """A layer's keys and values, and the cache that holds them. An embedding model has none."""

    keys_and_values: tuple[Value, Value]
    slot: Slot | None


class Gemma4(Decoder):
    embedding_architecture = "Gemma4TextModel"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._latest: dict[bool, _Stored] = {}
        self._layer_inputs: list[Value] = []
        self._whole = config
        self._sees = self.pooling is None and sees_images(config)
        self._has_spans = self._sees and _images_see_ahead(config)

    def plan(self) -> ModelPlan:
        text = super().plan()
        if not self._sees:
            return without_tower(text, self._whole, TOWER_ALIASES)
        return with_tower(text, self._whole, self.shape.hidden, self._has_spans)

    def read_config(self, config: Config) -> Config:
        is_unified = config.text("model_type").startswith("gemma4_unified")
        config = config.text_part().with_aliases(
            hidden_act="hidden_activation",
            num_experts_per_tok="top_k_experts",
            moe_intermediate_size="expert_intermediate_size",
        )
        config.refuse("use_bidirectional_attention", unless="vision")
        return config.with_defaults(
            vocab_size=262144,
            num_attention_heads=8,
            num_key_value_heads=4,
            head_dim=256,
            hidden_act="gelu_pytorch_tanh",
            hidden_size_per_layer_input=0 if is_unified else 256,
            max_position_embeddings=262144 if is_unified else 131072,
            sliding_window=1024 if is_unified else 512,
            rope_parameters=_ROPES,
            tie_word_embeddings=True,
        )

    def read_options(self, config: Config) -> DecoderOptions:
        layers, has_bias = self.shape.layers, config.flag("attention_bias", False)
        pattern = read_sliding_layers(config, periodic_pattern(layers, _PERIOD))
        if len(pattern) != layers:
            raise config.error(f"layer_types must have {layers} entries")
        return DecoderOptions(
            qkv_bias=has_bias,
            output_bias=has_bias,
            sliding_layers=(*pattern[:-1], False),  # transformers never lets the last layer slide.
            embedding_scale=self.shape.hidden**0.5,
            attention_scale=1.0,
            logit_softcap=config.optional_number("final_logit_softcapping"),
        )

    def naming(self) -> Naming:
        # The first checkpoints kept the unused projections of the layers that share a cache.
        sharing = "|".join(map(str, range(self._first_sharing, self.shape.layers)))
        unused = rf"(layers|blk)\.({sharing})\.(self_attn\.|attn_)[kv](_proj|_norm)?\."
        return Naming(_NAMES, aliases=_ALIASES, ignored=(_AUDIO, unused))

    @cached_property
    def _first_sharing(self) -> int:
        """The first of the layers that have no keys and values of their own."""
        config, layers = self.config, self.shape.layers
        if not config.values.get("num_kv_shared_layers"):
            return layers
        first = max(0, layers - config.size("num_kv_shared_layers"))
        if set(self.options.sliding_layers[:first]) != set(self.options.sliding_layers):
            raise config.error("num_kv_shared_layers leaves a type of layer no cache to read")
        return first

    @cached_property
    def _shapes(self) -> dict[bool, Shape]:
        """The heads of the sliding layers, under True, and those of the full ones."""
        config = self.config
        if "per_layer_config" not in config:  # The published spelling.
            has_own_count = config.flag("attention_k_eq_v", False)
            kv_heads = config.values.get("num_global_key_value_heads")
            full = config.with_values(
                head_dim=config.size("global_head_dim", 512),
                num_key_value_heads=kv_heads if has_own_count else None,
            )
            return {True: self.shape, False: Shape.of(full)}
        changes, shapes = config.section("per_layer_config"), dict[bool, Shape]()
        keys = {str(key).lstrip("0") or "0": key for key in changes.values}  # They are padded.
        for index, is_sliding in enumerate(self.options.sliding_layers):
            own = changes.section(keys.get(str(index), str(index))).values
            if others := own.keys() - {"head_dim", "num_key_value_heads"}:
                raise changes.error(f"{', '.join(sorted(others))} cannot differ between layers")
            shape = Shape.of(config.with_values(**own))
            if shapes.setdefault(is_sliding, shape) != shape:
                raise changes.error("the layers of one type must have the same heads")
        return shapes

    def rope(self, is_sliding: bool) -> Rope:
        return read_rope(self.config, self._shapes[is_sliding].head_size, self.window, is_sliding)

    def attention_style(self, is_sliding: bool) -> AttentionStyle:
        style = super().attention_style(is_sliding)
        if is_sliding and self._has_spans:  # Unlike Gemma 3's, the full layers stay causal.
            style = replace(style, mask="spans")
        return replace(style, head_size=self._shapes[is_sliding].head_size)

    def embed(self) -> Value:
        x = super().embed()
        if self.config.values.get("hidden_size_per_layer_input"):
            self._layer_inputs = self._embed_for_each_layer(x)
        return x

    def _embed_for_each_layer(self, x: Value) -> list[Value]:
        """Per-layer embeddings: a second table's rows, plus a projection of the first's."""
        trace, config, layers = self.trace, self.config, self.shape.layers
        size = config.size("hidden_size_per_layer_input")
        rows = config.size("vocab_size_per_layer_input", self.vocabulary_size)
        if rows < self.vocabulary_size:
            raise config.error("vocab_size_per_layer_input must not be below vocab_size")
        name = "model.embed_tokens_per_layer"
        table = self.embedding_table(name, rows, layers * size, "vocabulary")
        padding = (
            config.with_defaults(pad_token_id=0).token("pad_token_id", rows) if self._sees else None
        )
        embedded = trace.emit(Embed(table, layers * size, stand_in=padding))
        projected = self.linear(
            trace.scale(x, x.width**-0.5), "model.per_layer_model_projection", layers * size
        )
        projected = self.norm(projected, "model.per_layer_projection_norm", size)
        both = trace.add(projected, trace.scale(embedded, size**0.5))
        return trace.scale(both, 0.5**0.5).split(*[size] * layers)

    def layer(self, x: Value, index: int) -> Value:
        trace, name = self.trace, f"model.layers.{index}"
        mixed, output_layer = self.token_mixer(self.norm(x, f"{name}.input_layernorm"), name, index)
        if index == self._first_sharing - 1:  # No later layer stores anything of a token.
            x, mixed = self.keep_output_rows(self.shape.layers - 1, x, mixed)
        attended = self.linear(mixed, output_layer, x.width, self.options.output_bias)
        x = trace.add(x, self.norm(attended, f"{name}.attention_output_norm"))

        output = self.mlp(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp", index)
        if self.config.flag("enable_moe_block", False):
            output = self.norm(output, f"{name}.post_feedforward_layernorm_1")
            output = trace.add(output, self._experts(x, name))
        x = trace.add(x, self.norm(output, f"{name}.mlp_output_norm"))

        if self._layer_inputs:
            own = self._in_rows_of(x, self._layer_inputs[index])
            gate = self.linear(x, f"{name}.per_layer_input_gate", own.width)
            gated = trace.multiply(trace.activate(gate, self.activation), own)
            output = self.linear(gated, f"{name}.per_layer_projection", x.width)
            x = trace.add(x, self.norm(output, f"{name}.post_per_layer_input_norm"))
        factor = trace.constant(self.vector(f"{name}.layer_scalar.weight", 1), x.rows)
        return trace.multiply(x, factor)

    def _in_rows_of(self, x: Value, value: Value) -> Value:
        return value if value.rows == x.rows else self.trace.output_rows(value)

    def token_mixer(self, x: Value, name: str, index: int) -> tuple[Value, str]:
        trace, name = self.trace, f"{name}.self_attn"
        is_sliding = self.options.sliding_layers[index]
        shape, style = self._shapes[is_sliding], self.attention_style(is_sliding)
        if x.rows == "outputs":  # No row of a picture is among them.
            style = replace(style, mask="causal")
        widths = shape.qkv
        if self.config.flag("attention_k_eq_v", False) and not is_sliding:
            del widths["v_proj"]
        if index >= self._first_sharing:
            widths = {"q_proj": widths["q_proj"]}

        rotation = self._in_rows_of(x, self.rotation(is_sliding))

        def rotated(heads: Value, norm: str) -> Value:
            normed = self.norm(heads, f"{name}.{norm}", shape.head_size)
            return trace.rope(normed, rotation, shape.head_size)

        queries, *projected = self.projections(x, name, widths, self.options.qkv_bias)
        queries = rotated(queries, "q_norm")
        if projected:
            keys = rotated(projected[0], "k_norm")
            values = trace.norm(projected[-1], shape.head_size, self.norms.epsilon)
            slot = None if self.pooling else trace.cache_slot(shape.kv_heads, style)
            self._latest[is_sliding] = _Stored((keys, values), slot)
        stored = self._latest[is_sliding]
        is_in_cache = not projected and stored.slot is not None
        source = shape.kv_heads if is_in_cache else stored.keys_and_values
        return trace.attention(queries, source, style, stored.slot), f"{name}.o_proj"

    def mlp(self, x: Value, name: str, index: int) -> Value:
        width = self.config.size("intermediate_size")
        if self.config.flag("use_double_wide_mlp", False) and index >= self._first_sharing:
            width *= 2
        return self.gated_mlp(x, name, width, self.activation, has_bias=False)

    def _experts(self, x: Value, layer: str) -> Value:
        """x is the residual stream, which the router and the experts normalize differently."""
        trace, name = self.trace, f"{layer}.mlp"
        weight = self.vector(f"{name}.gate.scale", x.width)
        normed = trace.norm(x, x.width, self.norms.epsilon, weight=weight)
        logits = trace.scale(router_logits(self, normed, name), x.width**-0.5)
        scales = self.vector(f"{name}.experts.down_proj.scale", logits.width)
        router = Router(logits, read_top_k(self), normalizes=True, expert_scales=scales)
        inputs = self.norm(x, f"{layer}.pre_feedforward_layernorm_2")
        output = routed_experts(self, inputs, name, router)
        return self.norm(output, f"{layer}.post_feedforward_layernorm_2")


def _images_see_ahead(config: Config) -> bool:
    """A null switches it off, even in the unified models, which have it by default."""
    usual = "vision" if config.text("model_type").startswith("gemma4_unified") else None
    text = config.values.get("text_config", config.values)
    return bool(text.get("use_bidirectional_attention", usual) == "vision")


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    kinds = layer_types_from_gguf(header, config, _PERIOD)
    sliding_size = gguf_size(header, "attention.key_length_swa")
    kv_heads = gguf_sizes(header, "attention.head_count_kv", len(kinds))
    widths = gguf_sizes(header, "feed_forward_length", len(kinds))
    sizes = {"sliding_attention": sliding_size, "full_attention": config["head_dim"]}
    first_full = f"blk.{[*kinds[:-1], 'full_attention'].index('full_attention')}"
    return ropes_from_gguf(header, config, sliding_size) | {
        "layer_types": kinds,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): {"head_dim": sizes[kind], "num_key_value_heads": heads}
            for index, (kind, heads) in enumerate(zip(kinds, kv_heads, strict=True))
        },
        "attention_k_eq_v": not any(
            f"{first_full}.{tensor}.weight" in header.shapes for tensor in ("attn_v", "attn_qkv")
        ),
        "intermediate_size": widths[0],
        "vocab_size_per_layer_input": next(iter(header.shapes.get(_GGUF_TABLE, ())), None),
        "use_double_wide_mlp": widths[0] != widths[-1],
        "enable_moe_block": header.has_in_layer("ffn_gate_inp.weight"),
        "final_logit_softcapping": header.metadata.get("final_logit_softcapping") or None,
    }


FAMILY = Family(
    Gemma4,
    model_types=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    gguf=GgufLayout(
        "gemma4",
        keys=_GGUF_KEYS,
        config=_from_gguf,
        tensors=_GGUF_NAMES,
        sources=lambda config: [_OLLAMA_TENSORS],
        reads_rope_freqs=True,
        accepted_keys=("attention.value_length_swa",),  # The tensors' shapes decide it.
    ),
    projector=PROJECTOR,
)
