"""Olmo 3 (arXiv:2512.13961): OLMo 2 with three sliding layers to a full one, which alone has YaRN.

Its GGUF files have the architecture of OLMo 2.
"""

from dataclasses import replace

from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions, read_sliding_layers
from tokenmill.models.families.olmo2 import SLIDING_PERIOD, Olmo2
from tokenmill.models.family import Family
from tokenmill.models.layer_types import periodic_pattern
from tokenmill.models.rope import rope_settings


class Olmo3(Olmo2):
    def read_config(self, config: Config) -> Config:
        config = super().read_config(config).with_defaults(rope_theta=5e5, sliding_window=4096)
        # The published configs have one set of RoPE settings, whose base alone serves all layers.
        _, _, base = rope_settings(config)
        return config.with_defaults(rope_local_base_freq=base)

    def read_options(self, config: Config) -> DecoderOptions:
        pattern = periodic_pattern(self.shape.layers, SLIDING_PERIOD)
        sliding_layers = read_sliding_layers(config, pattern)
        return replace(super().read_options(config), sliding_layers=sliding_layers)


FAMILY = Family(Olmo3, model_types=("olmo3",))
