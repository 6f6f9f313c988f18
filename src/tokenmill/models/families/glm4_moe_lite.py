"""GLM-4.7-Flash: DeepSeek-V3's layers, with other defaults."""

from tokenmill.models.config import Config
from tokenmill.models.families.deepseek_v3 import DeepseekV3
from tokenmill.models.family import Family

GLM_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
}


class Glm4MoeLite(DeepseekV3):
    def read_config(self, config: Config) -> Config:
        config = config.with_defaults(first_k_dense_replace=1, routed_scaling_factor=1.8)
        return super().read_config(config.with_defaults(**GLM_DEFAULTS))


FAMILY = Family(Glm4MoeLite, model_types=("glm4_moe_lite",))
