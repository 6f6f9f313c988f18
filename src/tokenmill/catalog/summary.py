"""What a model's headers say of it, without planning or loading it."""

import contextlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tokenmill.contracts.errors import ModelLoadError, TokenmillError
from tokenmill.loaders.arrays import StoredArray
from tokenmill.loaders.digest import remembered
from tokenmill.loaders.files import read_json
from tokenmill.loaders.gguf.parts import part_names
from tokenmill.loaders.huggingface.safetensors_files import ADAPTER_FILES, is_adapter, read_arrays
from tokenmill.loaders.mlc.shards import MLC_CONFIG_FILE
from tokenmill.loaders.sources.local_model import LocalModel, files_of

# Raise the number when `Summary` changes, so that cached summaries are read again.
_CACHE_KEY = "summary 1"


@dataclass(frozen=True)
class Summary:
    format: str
    """GGUF, safetensors or MLC."""
    family: str
    parameters: int | None
    """None where the stored shapes do not tell, as for packed integers."""
    quantization: str
    context_window: int | None


def describe(model: LocalModel) -> Summary:
    """Raises ModelLoadError if the files are no model. The answer is kept until they change."""
    if not (files := files_of(model.path)):
        raise ModelLoadError(f"{model.source} holds no model.")
    return Summary(**json.loads(remembered(files, _CACHE_KEY, partial(_as_text, model.path))))


def summary_if_readable(model: LocalModel | None) -> Summary | None:
    """For listings, which one damaged model must not break. Loading it reports the damage."""
    with contextlib.suppress(TokenmillError, OSError):
        return None if model is None else describe(model)
    return None


def _as_text(path: Path) -> str:
    return json.dumps(asdict(_of_folder(path) if path.is_dir() else _of_gguf(path)))


def _of_gguf(path: Path) -> Summary:
    from gguf import LlamaFileType  # The gguf package is slow to import.

    from tokenmill.loaders.gguf.header import read_header

    headers = [read_header(path.with_name(name)) for name in part_names(path.name)]
    metadata, arrays = headers[0][0], [array for _, own in headers for array in own]
    family = metadata.require("general.architecture", str)
    file_types = {int(kind): kind.name.partition("_")[2] for kind in LlamaFileType}
    stated = metadata.get("general.file_type", int)
    quantization = file_types.get(-1 if stated is None else stated) or _commonest_type(arrays)
    window = metadata.get(f"{family}.context_length", int)
    return Summary("GGUF", family, _count(arrays), quantization, window)


def _of_folder(path: Path) -> Summary:
    names = [file.name for file in path.iterdir()]
    if MLC_CONFIG_FILE in names:
        config = read_json(path / MLC_CONFIG_FILE)
        window = _window(config, "context_window_size")
        return Summary("MLC", _family(config), None, str(config.get("quantization")), window)
    if is_adapter(names):
        kind = str(read_json(path / ADAPTER_FILES[0]).get("peft_type", "adapter")).lower()
        return Summary("safetensors", kind, None, "", None)
    config, arrays = read_json(path / "config.json"), read_arrays(path)
    window = _window(config, "max_position_embeddings")
    if isinstance(scheme := config.get("quantization_config"), Mapping):
        method = str(scheme.get("quant_method", "")).upper()
        return Summary("safetensors", _family(config), None, method, window)
    return Summary("safetensors", _family(config), _count(arrays), _commonest_type(arrays), window)


def _family(config: Mapping[str, Any]) -> str:
    return str(config.get("model_type") or "")


def _window(config: Mapping[str, Any], key: str) -> int | None:
    text = config.get("text_config")
    window = (text if isinstance(text, Mapping) else config).get(key)
    return window if type(window) is int and window > 0 else None


def _count(arrays: Iterable[StoredArray]) -> int:
    return sum(math.prod(array.shape) for array in arrays)


def _commonest_type(arrays: Iterable[StoredArray]) -> str:
    weights: Counter[str] = Counter()
    for array in arrays:
        weights[array.dtype.upper()] += math.prod(array.shape)
    return max(weights, key=weights.__getitem__, default="")
