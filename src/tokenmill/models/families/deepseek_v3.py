"""DeepSeek-V3 and R1 (arXiv:2412.19437): V2 with sigmoid routing and a correction bias."""

from tokenmill.models.config import Config
from tokenmill.models.deepseek_moe import SIGMOID_ROUTING
from tokenmill.models.family import Family
from tokenmill.models.latent_attention import LatentDecoder

_DEFAULTS = SIGMOID_ROUTING | {
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}


class DeepseekV3(LatentDecoder):
    def read_config(self, config: Config) -> Config:
        return super().read_config(config).with_defaults(**_DEFAULTS)


FAMILY = Family(DeepseekV3, model_types=("deepseek_v3",))
