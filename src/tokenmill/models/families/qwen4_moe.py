"""Qwen4 with experts, which is Qwen4-Exp under another name. Only the text model is run."""

from tokenmill.models.families.qwen4_exp import Qwen4Exp
from tokenmill.models.family import Family

FAMILY = Family(Qwen4Exp, model_types=("qwen4_moe", "qwen4_moe_text"))
