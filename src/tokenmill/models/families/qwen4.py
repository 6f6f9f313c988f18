"""Qwen4, dense: Qwen4-Exp without experts or n-gram embeddings. Only the text model is run."""

from tokenmill.models.families.qwen4_exp import Qwen4Exp
from tokenmill.models.family import Family

FAMILY = Family(Qwen4Exp, model_types=("qwen4", "qwen4_text"))
