"""Command R7B and Command A (arXiv:2504.00698): three sliding layers to a full one without RoPE."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions, read_sliding_layers
from tokenmill.models.families.cohere import Cohere, from_gguf
from tokenmill.models.family import Family
from tokenmill.models.layer_types import layer_types_from_gguf, periodic_pattern

_PERIOD = 4
# The published configs spell out what transformers takes for granted.
_FIXED = {
    "order_of_interleaved_layers": "local_attn_first",
    "position_embedding_type": "rope_gptj",
    "rotary_pct": 1,
    "use_gated_activation": True,
    "use_parallel_block": True,
}


class Cohere2(Cohere):
    def read_config(self, config: Config) -> Config:
        for key, value in _FIXED.items():
            config.refuse(key, unless=value)
        config.ignore("layer_switch", "use_embedding_sharing", "use_parallel_embedding")
        config.size("sliding_window")  # Without one, transformers would apply RoPE nowhere.
        config = config.with_aliases(sliding_window_pattern="_sliding_window_pattern")
        return super().read_config(config.with_defaults(rope_theta=1e4))

    def read_options(self, config: Config) -> DecoderOptions:
        period = config.size("sliding_window_pattern", _PERIOD)
        pattern = read_sliding_layers(config, periodic_pattern(self.shape.layers, period))
        return replace(super().read_options(config), sliding_layers=pattern, rope_layers=pattern)


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    entries = from_gguf(header, config)
    return entries | {
        "layer_types": layer_types_from_gguf(header, config, _PERIOD),
        "rope_theta": header.metadata.get("rope.freq_base_swa", entries["rope_theta"]),
    }


FAMILY = Family(Cohere2, model_types=("cohere2",), gguf=GgufLayout("cohere2", config=_from_gguf))
