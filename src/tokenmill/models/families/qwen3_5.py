"""Qwen3.5: Qwen3-Next with differently fused tensors, and Qwen3-VL's vision tower."""

from dataclasses import replace

from tokenmill.ir.naming import Fusions, fused
from tokenmill.models.config import Config
from tokenmill.models.delta_net_gguf import GGUF
from tokenmill.models.families.qwen3_next import Qwen3Next
from tokenmill.models.families.qwen3_vl import Qwen3Tower
from tokenmill.models.family import Family
from tokenmill.models.qwen_vision import QwenTower, QwenVisionDecoder


class Qwen35Tower(Qwen3Tower):
    has_deepstack = False


class Qwen35(QwenVisionDecoder, Qwen3Next):
    usual_sections = (11, 11, 10)

    def tower(self, config: Config) -> QwenTower | None:
        return Qwen35Tower(config)

    def delta_fusions(self) -> Fusions:
        widths = self.delta_widths
        del widths["in_proj_z"]
        return fused("in_proj_qkv", widths)


FAMILY = Family(
    Qwen35, model_types=("qwen3_5", "qwen3_5_text"), gguf=replace(GGUF, architecture="qwen35")
)
