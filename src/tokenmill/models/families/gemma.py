"""Gemma (arXiv:2403.08295): scaled embeddings, and norms whose stored weights lack a 1."""

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family


class Gemma(Decoder):
    def read_config(self, config: Config) -> Config:
        # The first configs say "gelu", but every Gemma was trained with its approximation.
        config.ignore("hidden_activation")
        if config.values.get("hidden_act", "gelu") == "gelu":
            config = config.with_values(hidden_act="gelu_pytorch_tanh")
        return config.with_defaults(
            head_dim=256, tie_word_embeddings=True, max_position_embeddings=8192
        )

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("attention_bias", False)
        return DecoderOptions(
            qkv_bias=has_bias, output_bias=has_bias, embedding_scale=self.shape.hidden**0.5
        )

    def naming(self) -> Naming:
        return Naming(adds_one=r"norm\.weight")


FAMILY = Family(Gemma, model_types=("gemma",), gguf=GgufLayout("gemma"))
