"""Qwen3.5: Qwen3-Next in other tensors. Only the text model is run."""

from dataclasses import replace

from tokenmill.ir.naming import Fusions, fused
from tokenmill.models.delta_net_gguf import GGUF
from tokenmill.models.families.qwen3_next import Qwen3Next
from tokenmill.models.family import Family


class Qwen35(Qwen3Next):
    def delta_fusions(self) -> Fusions:
        widths = self.delta_widths
        del widths["in_proj_z"]
        return fused("in_proj_qkv", widths)


FAMILY = Family(
    Qwen35, model_types=("qwen3_5", "qwen3_5_text"), gguf=replace(GGUF, architecture="qwen35")
)
