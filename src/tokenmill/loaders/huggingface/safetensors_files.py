"""The arrays of a checkpoint, in one safetensors file or in shards."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import StoredArray
from tokenmill.loaders.files import damaged, read_json, require_inside, require_real_file

WHOLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")
"""Where AutoGPTQ and AutoAWQ kept their settings before transformers knew them."""
MODELOPT_FILE = "hf_quant_config.json"

_DTYPES = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "F8_E8M0": "e8m0"}
_LENGTH_BYTES = 8
# torch.compile, FSDP, activation checkpointing and DistributedDataParallel wrap a module in these.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.|^module\.")


def is_adapter(names: Collection[str]) -> bool:
    """Some trainers save the base's config.json beside an adapter, so the weights decide."""
    has_model = "config.json" in names and (WHOLE_FILE in names or INDEX_FILE in names)
    return ADAPTER_FILES[0] in names and not has_model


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
        shape = tuple(entry["shape"])
        yield StoredArray(_WRAPPERS.sub("", name), path, offset, end - start, shape, dtype)
