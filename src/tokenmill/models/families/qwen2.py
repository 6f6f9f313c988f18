"""Qwen2 (arXiv:2407.10671) and Qwen2.5: Llama with biases on its queries, keys and values."""

from dataclasses import replace

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, read_sliding_layers
from tokenmill.models.family import Family


class Qwen2(Decoder):
    embedding_architecture = "Qwen2Model"

    def read_config(self, config: Config) -> Config:
        return config.with_defaults(max_position_embeddings=32768)

    def read_options(self, config: Config) -> DecoderOptions:
        options = DecoderOptions(qkv_bias=config.flag("qkv_bias", True))
        if not config.flag("use_sliding_window", False):  # The configs name one all the same.
            config.ignore("sliding_window", "max_window_layers", "layer_types")
            return options
        edge = config.values.get("max_window_layers", 28)
        if type(edge) is not int:
            raise config.error(f"max_window_layers must be a whole number, not {edge!r}")
        pattern = tuple(self.is_sliding(index, edge) for index in range(self.shape.layers))
        return replace(options, sliding_layers=read_sliding_layers(config, pattern))

    def is_sliding(self, index: int, max_window_layers: int) -> bool:
        """Whether a layer has the sliding window, where the config lists no `layer_types`."""
        return index >= max_window_layers


FAMILY = Family(
    Qwen2,
    model_types=("qwen2",),
    gguf=GgufLayout("qwen2"),
    converts_to="qwen2",
)
