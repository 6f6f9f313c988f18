"""StarCoder2 (arXiv:2402.19173)."""

from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family

# All three sizes were published with this window, which llama.cpp's converter leaves out.
_WINDOW = 4096


class StarCoder2(Decoder):
    def read_config(self, config: Config) -> Config:
        # The published configs keep these from StarCoder 1.
        config.ignore("activation_function", "layer_norm_epsilon", "scale_attn_weights")
        return config.with_aliases(rms_norm_eps="norm_epsilon").with_defaults(
            hidden_act="gelu_pytorch_tanh", rms_norm_eps=1e-5, tie_word_embeddings=True
        )

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("use_bias", True)
        return DecoderOptions(
            layer_norm=True,
            qkv_bias=has_bias,
            output_bias=has_bias,
            mlp_bias=has_bias,
            gated_mlp=False,
            sliding_layers=(True,),
        )

    def naming(self) -> Naming:
        return Naming({"up_proj": "c_fc", "down_proj": "c_proj"})


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    window = {"sliding_window": _WINDOW} if header.may_omit_window(_WINDOW) else {}
    return {"use_bias": header.has_qkv_bias, **window}


FAMILY = Family(
    StarCoder2, model_types=("starcoder2",), gguf=GgufLayout("starcoder2", config=_from_gguf)
)
