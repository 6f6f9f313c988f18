"""XLM-RoBERTa (arXiv:1911.02116), which is RoBERTa with a multilingual vocabulary."""

from tokenmill.models.families.roberta import Roberta
from tokenmill.models.family import Family

FAMILY = Family(Roberta, model_types=("xlm-roberta",), fallback_heads=("ForCausalLM",))
