"""GPTBigCode, or StarCoder (arXiv:2305.06161): GPT-2 with multi-query attention."""

from dataclasses import replace

from tokenmill.contracts.layouts import GgufLayout
from tokenmill.ir.naming import NOTHING, Naming, fused
from tokenmill.models.config import Config
from tokenmill.models.families.gpt2 import Gpt2
from tokenmill.models.family import Family


class GptBigCode(Gpt2):
    def read_config(self, config: Config) -> Config:
        if config.flag("multi_query", True):
            config = config.with_defaults(num_key_value_heads=1)
        return super().read_config(config)

    def naming(self) -> Naming:
        fusions = fused("c_attn", self.shape.qkv, self.shape.kv_heads)
        return replace(super().naming(), fusions=fusions, transposed=NOTHING)


FAMILY = Family(GptBigCode, model_types=("gpt_bigcode",), gguf=GgufLayout("starcoder"))
