"""Kimi K2 (arXiv:2507.20534), which is a DeepSeek-V3, and the text model of K2.5 and later."""

from tokenmill.ir.naming import Naming
from tokenmill.models.config import Config
from tokenmill.models.families.deepseek_v3 import DeepseekV3
from tokenmill.models.family import Family
from tokenmill.models.text_part import TEXT_ALIASES

# transformers saves the text model's layers under the name of the vision tower's.
_ALIASES = TEXT_ALIASES | {r"^model\.blocks\.": "model.layers."}


class KimiK2(DeepseekV3):
    def read_config(self, config: Config) -> Config:
        return super().read_config(config.text_part())

    def naming(self) -> Naming:
        return super().naming().extended(_ALIASES, (r"^(model\.)?(vision_tower|mm_projector)\.",))


FAMILY = Family(KimiK2, model_types=("kimi_k2", "kimi_k25"))
