"""The arrays of a checkpoint, in one safetensors file or in shards."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import StoredArray
from tokenmill.loaders.files import damaged, read_json, require_inside, require_real_file

WHOLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")
"""Where AutoGPTQ and AutoAWQ kept their settings before transformers knew them."""

_DTYPES = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2"}
_LENGTH_BYTES = 8


def weight_names(folder: Path, names: Collection[str]) -> list[str]:
    """Which of a model's `names` hold its weights. With an index, stray files do not count."""
    if INDEX_FILE in names:
        return _shard_names(folder / INDEX_FILE)
    candidates = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    if len(candidates) == 1 and any(name in names for name in QUANTIZATION_FILES):
        return candidates
    if WHOLE_FILE not in names and any(name.endswith((".bin", ".pt", ".pth")) for name in names):
        raise ModelLoadError(
            f"{folder} has no {WHOLE_FILE}, and its pickled weights could run code when they are "
            "read. Save the model as safetensors."
        )
    return [WHOLE_FILE]


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise damaged(index, "it has no weight_map")
    return [require_inside(name, index) for name in sorted(set(map(str, weight_map.values())))]


def read_arrays(folder: Path) -> list[StoredArray]:
    names = weight_names(folder, [path.name for path in folder.iterdir()])
    return [array for name in names for array in list_arrays(folder / name)]


def list_arrays(path: Path) -> Iterator[StoredArray]:
    require_real_file(path)
    try:
        # The library checks the header against the file, but cannot give NumPy 8-bit floats.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError, ValueError) as error:
        raise damaged(path, str(error)) from None
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        dtype = _DTYPES.get(entry["dtype"], entry["dtype"].lower())
        offset = _LENGTH_BYTES + length + start
        yield StoredArray(name, path, offset, end - start, tuple(entry["shape"]), dtype)
