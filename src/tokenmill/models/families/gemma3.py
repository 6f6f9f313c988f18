"""Gemma 3 (arXiv:2503.19786): QK-norm, and five sliding layers with their own RoPE to a full one.

Of a checkpoint with a vision tower, only the text model is run.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.ir.plan import Pooling
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions, read_sliding_layers
from tokenmill.models.families.gemma2 import Gemma2, attention_from_gguf
from tokenmill.models.family import Family
from tokenmill.models.layer_types import periodic_pattern
from tokenmill.models.text_part import TEXT_ALIASES

_LAYERS_OF_27B = 62


class Gemma3(Gemma2):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if self.pooling is None and self.config.values.get("is_causal") is False:
            self.pooling = Pooling("mean", normalizes=True)

    def read_config(self, config: Config) -> Config:
        config = config.text_part().with_defaults(
            vocab_size=262208,
            num_attention_heads=8,
            num_key_value_heads=4,
            max_position_embeddings=131072,
            rope_theta=1e6,
            rope_local_base_freq=1e4,
        )
        config = super().read_config(config)
        if not config.flag("use_bidirectional_attention", False):
            return config
        # EmbeddingGemma's window spans both sides of a token.
        return config.with_values(
            is_causal=False, sliding_window=config.size("sliding_window") // 2
        )

    def read_options(self, config: Config) -> DecoderOptions:
        period = config.size("sliding_window_pattern", 6)
        pattern = periodic_pattern(self.shape.layers, period)
        return replace(
            super().read_options(config),
            qk_norm=True,
            sliding_layers=read_sliding_layers(config, pattern),
        )

    def naming(self) -> Naming:
        ignored = (r"^(model\.)?(vision_tower|multi_modal_projector)\.",)
        return super().naming().extended(TEXT_ALIASES, ignored)


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    if not config.get("sliding_window"):
        entries["layer_types"] = ["full_attention"]
    # Ollama's files leave out the scaling, which every size with a vision tower has.
    if not config["rope_scaling"] and any(name.startswith("v.") for name in header.shapes):
        entries["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    return entries | attention_from_gguf(header, config, _LAYERS_OF_27B)


FAMILY = Family(
    Gemma3, model_types=("gemma3", "gemma3_text"), gguf=GgufLayout("gemma3", config=_from_gguf)
)
