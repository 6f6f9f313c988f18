"""SmolVLM (arXiv:2504.05299), which has Idefics3's architecture."""

from tokenmill.models.families.idefics3 import Idefics3
from tokenmill.models.family import Family

FAMILY = Family(Idefics3, model_types=("smolvlm",))
