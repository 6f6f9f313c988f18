"""Phi-1.5 (arXiv:2309.05463) and Phi-2, whose attention and MLP run side by side."""

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family

_NAMES = {
    "model.norm": "model.final_layernorm",
    "o_proj": "dense",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "up_proj": "fc1",
    "down_proj": "fc2",
}


class Phi(Decoder):
    def read_config(self, config: Config) -> Config:
        return config.with_aliases(rms_norm_eps="layer_norm_eps").with_defaults(
            partial_rotary_factor=0.5, hidden_act="gelu_new", rms_norm_eps=1e-5
        )

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(
            layer_norm=True,
            qkv_bias=True,
            output_bias=True,
            mlp_bias=True,
            head_bias=True,
            gated_mlp=False,
            qk_norm=config.flag("qk_layernorm", False),
            parallel_residual="shared norm",
        )

    def naming(self) -> Naming:
        return Naming(_NAMES)


FAMILY = Family(Phi, model_types=("phi",), gguf=GgufLayout("phi2"))
