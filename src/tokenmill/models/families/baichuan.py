"""Baichuan 1 and 2 (arXiv:2309.10305). Their configs tell the variants apart only by size."""

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.naming import NOTHING, Naming, fused
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions
from tokenmill.models.family import Family

_LAYERS_OF_13B = 40
_VOCABULARY_OF_BAICHUAN2 = 125_696


class Baichuan(Decoder):
    def read_config(self, config: Config) -> Config:
        return config.with_aliases(max_position_embeddings="model_max_length")

    def read_options(self, config: Config) -> DecoderOptions:
        return DecoderOptions(positions="alibi" if self.shape.layers == _LAYERS_OF_13B else "rope")

    def naming(self) -> Naming:
        has_norm_head = self.vocabulary_size == _VOCABULARY_OF_BAICHUAN2
        return Naming(
            fusions=fused("W_pack", self.shape.qkv),
            unit_rows="lm_head" if has_norm_head else NOTHING,
        )


FAMILY = Family(Baichuan, model_types=("baichuan",), gguf=GgufLayout("baichuan", permutes_qk=True))
