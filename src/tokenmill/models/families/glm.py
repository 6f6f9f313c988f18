"""GLM-4-9B (arXiv:2406.12793), which rotates half of each head with interleaved RoPE."""

from tokenmill.ir.naming import Naming, fused
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family


class Glm(Decoder):
    def read_config(self, config: Config) -> Config:
        return config.with_defaults(partial_rotary_factor=0.5, head_dim=128)

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(
            qkv_bias=config.flag("attention_bias", True), positions="interleaved rope"
        )

    def naming(self) -> Naming:
        return Naming(fusions=fused("gate_up_proj", self.gate_up_widths))


FAMILY = Family(Glm, model_types=("glm",))
