"""OLMo 2 (arXiv:2501.00656), which normalizes the outputs of its blocks and not their inputs."""

from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.ir.ops import Value
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family
from tokenmill.models.layer_types import layer_types_from_gguf, ropes_from_gguf

SLIDING_PERIOD = 4
"""Of Olmo 3."""
_NAMES = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}


class Olmo2(Decoder):
    def read_config(self, config: Config) -> Config:
        return config.with_defaults(rms_norm_eps=1e-5)

    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("attention_bias", False)
        return DecoderOptions(
            qkv_bias=has_bias, output_bias=has_bias, qk_norm=True, pre_norms=False, post_norms=True
        )

    def naming(self) -> Naming:
        return Naming(_NAMES)

    def qk_norm(self, x: Value, name: str) -> Value:
        """Normalizes all heads together."""
        return self.norm(x, name)


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    """A file with a sliding window holds an Olmo 3."""
    if not config.get("sliding_window"):
        return {}
    return ropes_from_gguf(header, config, config["head_dim"]) | {
        "model_type": "olmo3",
        "layer_types": layer_types_from_gguf(header, config, SLIDING_PERIOD),
    }


FAMILY = Family(
    Olmo2,
    model_types=("olmo2",),
    gguf=GgufLayout("olmo2", config=_from_gguf, other_names=("olmo3",)),
)
