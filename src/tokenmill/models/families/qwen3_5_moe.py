"""Qwen3.5 with experts."""

from dataclasses import replace

from tokenmill.models.delta_net_gguf import GGUF
from tokenmill.models.families.qwen3_5 import Qwen35
from tokenmill.models.family import Family

FAMILY = Family(
    Qwen35,
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    gguf=replace(GGUF, architecture="qwen35moe"),
)
