"""DeepSeekMoE 16B (arXiv:2401.06066): Llama's attention, with routed and shared experts."""

from dataclasses import replace

from tokenmill.models.config import Config
from tokenmill.models.decoder import DecoderOptions
from tokenmill.models.deepseek_moe import GGUF, DeepseekMoe
from tokenmill.models.family import Family


class Deepseek(DeepseekMoe):
    def read_options(self, config: Config) -> DecoderOptions:
        has_bias = config.flag("attention_bias", False)
        return DecoderOptions(qkv_bias=has_bias, output_bias=has_bias)


FAMILY = Family(Deepseek, model_types=("deepseek",), gguf=replace(GGUF, permutes_qk=True))
