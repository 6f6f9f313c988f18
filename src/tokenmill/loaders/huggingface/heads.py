"""The files of a drafting head: config.json and safetensors, without a tokenizer."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tokenmill.contracts.backend import WeightPart, WeightSource
from tokenmill.ir.arrays import F32, I32
from tokenmill.loaders.arrays import ArrayCatalog
from tokenmill.loaders.files import damaged, read_json
from tokenmill.loaders.huggingface.safetensors_files import list_arrays, weight_names
from tokenmill.loaders.huggingface.store import SafetensorsStore

HeadKind = Literal["eagle", "eagle3", "medusa"]

_MEDUSA_FILE = "medusa_lm_head.safetensors"
_SPELLINGS = {r"^model\.": "", r"^midlayer\.": "layers.0.", r"^(?=\d)": "medusa_head."}
_TELLING_TENSORS: dict[HeadKind, str] = {
    "eagle3": "layers.0.hidden_norm.weight",
    "eagle": "fc.weight",
    "medusa": "medusa_head.0.0.linear.weight",
}


def is_head(config: dict[str, Any], has_tokenizer: bool) -> bool:
    """Whether a repository is a draft head, as far as that shows before its weights are fetched."""
    has_one_layer = config.get("num_hidden_layers") == 1
    return not has_tokenizer and ("medusa_num_heads" in config or has_one_layer)


def head_files(folder: Path, names: Collection[str]) -> list[str]:
    return [_MEDUSA_FILE] if _MEDUSA_FILE in names else weight_names(folder, names)


@dataclass(frozen=True)
class StoredHead:
    kind: HeadKind
    config: dict[str, Any]
    config_path: Path
    tensors: SafetensorsStore

    def target_tokens(self, count: int, vocabulary_size: int) -> I32:
        """EAGLE-3 scores only the commonest tokens, and stores how far each lies from its place."""
        tokens, arrays = np.arange(count), self.tensors.arrays
        if "d2t" in arrays or count != vocabulary_size:
            offsets = arrays.take("d2t", ("i64", "i32"), (count,))
            kind = "<i8" if offsets.dtype == "i64" else "<i4"
            tokens += offsets.read_bytes(...).view(kind)[:, 0]
            if tokens.min() < 0 or tokens.max() >= vocabulary_size:
                raise damaged(offsets.path, "d2t leads outside the vocabulary")
        return tokens.astype(np.int32)


def read_head(path: Path) -> StoredHead | None:
    """The draft head in a folder, or None if it holds anything else, such as a whole model."""
    config_path = path / "config.json"
    if not config_path.exists():
        return None
    names = head_files(path, [file.name for file in path.iterdir()])
    stored = (array for name in names for array in list_arrays(path / name))
    arrays = ArrayCatalog(path, "config.json", stored)
    arrays.rename(_usual_name)
    for kind, name in _TELLING_TENSORS.items():
        if name in arrays:
            store = SafetensorsStore(arrays, {}, config_path)
            return StoredHead(kind, read_json(config_path), config_path, store)
    return None


def _usual_name(name: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


class HeadWeights:
    """The head's own weights, and the target's for the `borrowed` names."""

    def __init__(self, own: WeightSource, target: WeightSource, borrowed: Collection[str]) -> None:
        self.description = own.description
        self._own = own
        self._target = target
        self._borrowed = borrowed

    def digest(self) -> str | None:
        digests = self._own.digest(), self._target.digest()
        return None if None in digests else repr(digests)

    def vector(self, name: str) -> F32:
        return self._source(name).vector(name)

    def parts(self, name: str) -> Sequence[WeightPart]:
        return self._source(name).parts(name)

    def _source(self, name: str) -> WeightSource:
        return self._target if name in self._borrowed else self._own
