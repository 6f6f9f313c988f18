"""EmbeddingGemma (arXiv:2509.20354) in GGUF. Its folders are Gemma 3's, with two-way attention."""

from collections.abc import Mapping
from typing import Any

from tokenmill.contracts.layouts import GgufHeader, GgufLayout
from tokenmill.models.families.gemma2 import attention_from_gguf
from tokenmill.models.families.gemma3 import Gemma3
from tokenmill.models.family import Family


def _from_gguf(header: GgufHeader, config: Mapping[str, Any]) -> dict[str, Any]:
    return attention_from_gguf(header, config) | {"use_bidirectional_attention": True}


FAMILY = Family(
    Gemma3,
    model_types=("gemma3_text",),
    gguf=GgufLayout("gemma-embedding", config=_from_gguf, is_encoder=True),
)
