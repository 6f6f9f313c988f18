"""LFM3: LFM2 with sliding windows, a gate on each attention head, and norms after each block."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.contracts.layouts import GgufHeader
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions
from tokenmill.models.families.lfm2 import GGUF, Lfm2
from tokenmill.models.family import Family
from tokenmill.models.layer_types import layer_types_from_gguf, ropes_from_gguf
from tokenmill.models.layers import read_count

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.5,
    },
}
_PERIOD = ("sliding_attention", "conv", "full_attention", "conv")


class Lfm3(Lfm2):
    supported_layers = (*Lfm2.supported_layers, "sliding_attention")

    def read_config(self, config: Config) -> Config:
        config = config.text_part().with_defaults(
            head_dim=128, conv_L_cache=7, sliding_window=256, rope_parameters=_ROPES
        )
        return super().read_config(config)

    def default_layer_types(self, config: Config) -> list[str]:
        layers = range(1, read_count(config, "num_hidden_layers"))
        return ["conv", *(_PERIOD[index % len(_PERIOD)] for index in layers)]

    def read_mlp_width(self, config: Config) -> int:
        return config.size("intermediate_size")

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("attention_bias", False)
        kinds = config.choices("layer_types", self.supported_layers)
        return DecoderOptions(
            qk_norm=True,
            qkv_bias=has_bias,
            output_bias=has_bias,
            post_norms=config.flag("use_sandwich_norm", True),
            sliding_layers=tuple(kind == "sliding_attention" for kind in kinds),
        )

    def naming(self) -> Naming:
        aliases = {
            r"\.post_operator_norm\.": ".attention_output_norm.",
            r"\.post_ffn_norm\.": ".mlp_output_norm.",
            r"\.g_proj\.": ".gate_proj.",
        }
        return super().naming().extended(aliases)

    def attention_block(self, x: Value, name: str, index: int) -> tuple[Value, str]:
        attended, output_layer = super().attention_block(x, name, index)
        if self.config.flag("use_attention_gate", True):
            gate = self.linear(x, f"{name}.self_attn.gate_proj", self.shape.heads, role="exact")
            attended = self.trace.multiply(attended, self.trace.activate(gate, "sigmoid"))
        return attended, output_layer


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    entries = GGUF.config(header, config)
    kinds = zip(entries["layer_types"], layer_types_from_gguf(header, config, 1), strict=True)
    return {
        **entries,
        **ropes_from_gguf(header, config, config["head_dim"]),
        "layer_types": [mixer if mixer == "conv" else reach for mixer, reach in kinds],
        "attention_bias": any(header.layers_with("attn_output.bias")),
        "use_attention_gate": any(header.layers_with("attn_gate.weight")),
        "use_sandwich_norm": header.has_in_layer("post_attention_norm.weight"),
    }


FAMILY = Family(
    Lfm3,
    model_types=("lfm3", "lfm3_vl"),
    gguf=replace(
        GGUF,
        architecture="lfm3",
        config=_from_gguf,
        tensors={**GGUF.tensors, "self_attn.gate_proj": "attn_gate"},
        sources=lambda config: (),
        reads_rope_freqs=True,
    ),
)
