"""Orion-14B: Llama with LayerNorm."""

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family


class Orion(Decoder):
    def read_config(self, config: Config) -> Config:
        return config.with_defaults(max_position_embeddings=4096)

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(layer_norm=True)


FAMILY = Family(Orion, model_types=("orion",), gguf=GgufLayout("orion"))
