"""Muse Glimmer: gated attention between two norms, and a full layer without RoPE in every four.

Of a checkpoint with a vision tower, only the text model is run.
"""

from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, read_sliding_layers
from tokenmill.models.families.gemma2 import SANDWICH_NORMS
from tokenmill.models.family import Family
from tokenmill.models.layer_types import layer_types_from_gguf, periodic_pattern
from tokenmill.models.rope import rope_settings
from tokenmill.models.text_part import TEXT_ALIASES

_PERIOD = 4


class MuseGlimmer(Decoder):
    def read_config(self, config: Config) -> Config:
        config = config.text_part().with_aliases(hidden_act="hidden_activation")
        return config.with_defaults(
            head_dim=128, max_position_embeddings=131072, rms_norm_eps=1e-5, sliding_window=2048
        )

    def read_options(self, config: Config) -> DecoderOptions:
        layers, has_bias = self.shape.layers, config.flag("attention_bias", False)
        pattern = periodic_pattern(layers, _PERIOD, first_full=layers - 1)
        cap = config.values.get("final_logit_softcapping", 20)
        return DecoderOptions(
            qkv_bias=has_bias,
            output_bias=has_bias,
            rope_layers=self._rope_layers(config) if "layer_rope_theta" in config else pattern,
            sliding_layers=read_sliding_layers(config, pattern),
            qk_norm=True,
            post_norms=True,
            attention_scale=config.number("qk_scale_factor", 3.87) * self.shape.head_size**-0.5,
            logit_scale=config.number("output_multiplier", 26**-0.5),
            logit_softcap=config.number("final_logit_softcapping", 20) if cap else None,
        )

    def _rope_layers(self, config: Config) -> tuple[bool, ...]:
        layers, bases = self.shape.layers, config.values["layer_rope_theta"]
        _, _, base = rope_settings(config)
        is_list = isinstance(bases, list) and len(bases) == layers
        if not is_list or any(own not in (0, base) for own in bases):
            raise config.error(f"layer_rope_theta must list 0 or {base:g} for {layers} layers")
        return tuple(map(bool, bases))

    def naming(self) -> Naming:
        return Naming(
            SANDWICH_NORMS,
            aliases=TEXT_ALIASES,
            ignored=(r"^(model\.)?vision_(tower|adapter|projection)\.",),
            adds_one=r"(layernorm|output_norm)\.weight",
        )

    def embed(self) -> Value:
        x = super().embed()
        return self.trace.norm(x, x.width, self.norms.epsilon)

    def norm(self, x: Value, name: str, group: int | None = None) -> Value:
        if not name.endswith("output_norm"):
            return super().norm(x, name, group)
        weight = self.vector(f"{name}.weight", x.width)
        epsilon = self.config.number("post_norm_eps", 1e-8)
        return self.trace.norm(x, x.width, epsilon, weight=weight)

    def qk_norm(self, x: Value, name: str) -> Value:
        if self.config.flag("has_qk_norm_weights", False):
            return super().qk_norm(x, name)
        return self.trace.norm(x, self.shape.head_size, self.norms.epsilon)

    def token_mixer(self, x: Value, name: str, index: int) -> tuple[Value, str]:
        attended, output_layer = super().token_mixer(x, name, index)
        gate = self.linear(x, f"{name}.self_attn.gate_proj", attended.width)
        return self.trace.multiply(attended, self.trace.activate(gate, "sigmoid")), output_layer


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    """The converter makes up weights for the QK-norm, which hold `qk_scale_factor`."""
    kinds = layer_types_from_gguf(header, config, _PERIOD)
    base = header.metadata.get("rope.freq_base_swa", config.get("rope_theta", 1e4))
    return {
        "layer_types": kinds,
        "rope_theta": base,
        "layer_rope_theta": [base if kind == "sliding_attention" else 0 for kind in kinds],
        "has_qk_norm_weights": True,
        "qk_scale_factor": 1.0,
        "final_logit_softcapping": header.metadata.get("final_logit_softcapping", 0),
    }


FAMILY = Family(
    MuseGlimmer,
    model_types=("muse_glimmer", "muse_glimmer_text"),
    gguf=GgufLayout(
        "muse-glimmer",
        keys={"output_multiplier": "logit_scale"},
        config=_from_gguf,
        tensors={"self_attn.gate_proj": "attn_gate"},
        permutes_qk=True,
    ),
)
