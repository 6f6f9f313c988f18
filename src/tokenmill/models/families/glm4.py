"""GLM-4-0414: GLM-4-9B with post-norms."""

from dataclasses import replace

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.naming import Naming
from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions
from tokenmill.models.families.glm import Glm
from tokenmill.models.family import Family

_NAMES = {
    "attention_output_norm": "post_self_attn_layernorm",
    "mlp_output_norm": "post_mlp_layernorm",
}


class Glm4(Glm):
    def read_options(self, config: Config) -> DecoderOptions:
        return replace(super().read_options(config), post_norms=True)

    def naming(self) -> Naming:
        return replace(super().naming(), renames=_NAMES)


FAMILY = Family(
    Glm4,
    model_types=("glm4",),
    gguf=GgufLayout("glm4", config=lambda header, _: {"attention_bias": header.has_qkv_bias}),
)
