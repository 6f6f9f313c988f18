"""Baichuan 1 and 2. Their configs tell the variants apart only by size."""

from tokenmill.ir.naming import NOTHING, Naming, fused
from tokenmill.ir.plan import ModelPlan
from tokenmill.models.config import Config
from tokenmill.models.decoder import Decoder, DecoderOptions, Shape

_LAYERS_WITH_ALIBI = 40
_SECOND_VOCABULARY = 125_696


def plan(config: Config) -> ModelPlan:
    config = config.with_aliases(max_position_embeddings="model_max_length")
    shape = Shape.of(config)
    unit_rows = "lm_head" if config.size("vocab_size") == _SECOND_VOCABULARY else NOTHING
    naming = Naming(fusions=fused("W_pack", shape.qkv), unit_rows=unit_rows)
    options = DecoderOptions(
        positions="alibi" if shape.layers == _LAYERS_WITH_ALIBI else "halves", naming=naming
    )
    return Decoder(config, options).plan()
