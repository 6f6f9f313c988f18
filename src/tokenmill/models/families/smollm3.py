"""SmolLM3: Llama without RoPE in every fourth layer (NoPE, arXiv:2501.18795)."""

from dataclasses import replace

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions, read_sliding_layers
from tokenmill.models.families.llama import Llama
from tokenmill.models.family import Family
from tokenmill.models.layer_types import read_rope_layers


class SmolLm3(Llama):
    def read_config(self, config: Config) -> Config:
        return config.with_defaults(
            max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True
        )

    def read_options(self, config: Config) -> DecoderOptions:
        rope_layers = read_rope_layers(config, self.shape.layers)
        options = replace(super().read_options(config), rope_layers=rope_layers)
        if not config.flag("use_sliding_window", False):
            config.ignore("sliding_window", "layer_types")
            return options
        nope_layers = tuple(not has_rope for has_rope in rope_layers)
        return replace(options, sliding_layers=read_sliding_layers(config, nope_layers))


FAMILY = Family(
    SmolLm3,
    model_types=("smollm3",),
    gguf=GgufLayout("smollm3", keys={"no_rope_layers": "attention.rope_pattern"}, permutes_qk=True),
    converts_to="smollm3",
)
