"""Qwen3-VL with experts."""

from dataclasses import replace

from tokenmill.ir.naming import Naming
from tokenmill.models.config import Config
from tokenmill.models.families.qwen3_moe import Qwen3Moe
from tokenmill.models.families.qwen3_vl import Qwen3Tower
from tokenmill.models.family import Family
from tokenmill.models.qwen_vision import QwenTower, QwenVisionDecoder, text_config
from tokenmill.models.qwen_vision_gguf import text_layout


class Qwen3VlMoe(QwenVisionDecoder, Qwen3Moe):
    usual_sections = (24, 20, 20)

    def tower(self, config: Config) -> QwenTower:
        return Qwen3Tower(config)

    def read_config(self, config: Config) -> Config:
        config = text_config(config).with_defaults(rope_theta=500_000, norm_topk_prob=True)
        return super().read_config(config)

    def naming(self) -> Naming:
        # Qwen's own files have them transposed, and those that transformers 5 saves do not.
        return replace(super().naming(), expert_stacks="by their shapes")


FAMILY = Family(
    Qwen3VlMoe,
    model_types=("qwen3_vl_moe", "qwen3_vl_moe_text"),
    gguf=text_layout("qwen3vlmoe"),
)
