"""Between the tensors of transformers and those of GGUF."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gguf import MODEL_ARCH_NAMES, TensorNameMap
from numpy.typing import NDArray

_ARCHITECTURES = {name: architecture for architecture, name in MODEL_ARCH_NAMES.items()}
_INTERLEAVED_HEADS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}


class TensorNaming:
    """`config` has passed the model's checks."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._map = TensorNameMap(_ARCHITECTURES[config["model_type"]], config["num_hidden_layers"])

    def stored_name(self, name: str) -> str:
        return self._map.get_name(name, try_suffixes=(".weight", ".bias")) or name

    def stored_rows(self, name: str, rows: int) -> NDArray[np.intp]:
        """Where each row stands in the file. Llama's files rotate neighbours, and not halves."""
        key = _INTERLEAVED_HEADS.get(self.stored_name(name).split(".")[-2])
        if key is None or self._config["model_type"] != "llama":
            return np.arange(rows)
        heads = self._config.get(key) or self._config["num_attention_heads"]
        return np.arange(rows).reshape(heads, -1, 2).transpose(0, 2, 1).ravel()
