"""StarCoder2."""

from tokenmill.ir.naming import Naming
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions


def plan(config: Config) -> ModelPlan:
    config = config.with_aliases(rms_norm_eps="norm_epsilon")
    config = config.with_defaults(
        hidden_act="gelu_pytorch_tanh", rms_norm_eps=1e-5, tie_word_embeddings=True
    )
    has_bias = config.flag("use_bias", True)
    options = DecoderOptions(
        layer_norm=True,
        qkv_bias=has_bias,
        output_bias=has_bias,
        mlp_bias=has_bias,
        gated=False,
        slides=(True,),
        naming=Naming({"up_proj": "c_fc", "down_proj": "c_proj"}),
    )
    return Decoder(config, options).plan()
