"""DeepSeek-V2 and V2-Lite (arXiv:2405.04434): latent attention, and softmax routing.

GGUF's architecture deepseek2 also holds V3, Kimi K2 and GLM-4.7-Flash. They differ only in the
defaults of their configs, and a file states all of those.
"""

from dataclasses import replace

from tokenmill.models.config import Config
from tokenmill.models.family import Family
from tokenmill.models.latent_attention import GGUF, LatentDecoder


class DeepseekV2(LatentDecoder):
    def read_config(self, config: Config) -> Config:
        return super().read_config(config).with_defaults(n_shared_experts=2)


FAMILY = Family(
    DeepseekV2, model_types=("deepseek_v2",), gguf=replace(GGUF, other_names=("glm4moelite",))
)
