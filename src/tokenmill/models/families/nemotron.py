"""Nemotron-4 (arXiv:2402.16819) and Minitron: squared ReLU, and LayerNorm weights that lack a 1."""

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family


class Nemotron(Decoder):
    def read_config(self, config: Config) -> Config:
        config = config.with_aliases(
            rms_norm_eps="norm_eps", head_dim="kv_channels", partial_rotary_factor="rope_percent"
        )
        return config.with_defaults(
            hidden_act="relu2",
            max_position_embeddings=4096,
            partial_rotary_factor=0.5,
            rms_norm_eps=1e-5,
        )

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("attention_bias", False)
        return DecoderOptions(
            layer_norm=True,
            qkv_bias=has_bias,
            output_bias=has_bias,
            mlp_bias=config.flag("mlp_bias", False),
            gated_mlp=False,
        )

    def naming(self) -> Naming:
        return Naming(adds_one=r"norm\.weight")


FAMILY = Family(Nemotron, model_types=("nemotron",), gguf=GgufLayout("nemotron"))
