"""Mistral 7B (arXiv:2310.06825) and Nemo: Llama with an optional sliding window."""

from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, read_sliding_layers
from tokenmill.models.family import Family


class Mistral(Decoder):
    embedding_architecture = "MistralModel"

    def read_config(self, config: Config) -> Config:
        return config.with_defaults(max_position_embeddings=131072)

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(sliding_layers=read_sliding_layers(config, (True,)))


FAMILY = Family(Mistral, model_types=("mistral",), converts_to="llama")
