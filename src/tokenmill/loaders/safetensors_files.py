"""The tensors of a Hugging Face checkpoint, in one safetensors file or in shards."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.files import read_json, require_real_file

WHOLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    shape: tuple[int, ...]
    dtype: str
    """As safetensors spells it, in lower case."""

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Read a range of the first axis."""
        # safetensors asks NumPy for bfloat16 by name, and this import teaches it that name.
        import ml_dtypes  # noqa: F401

        # Closing the file again drops its mapped pages from this process's memory.
        with _open(self.path) as file:
            rows: NDArray[Any] = file.get_slice(self.name)[start:stop]
        return rows


def weight_files(folder: Path) -> list[Path]:
    """The files that hold the weights. With an index, stray files beside them do not count."""
    index = folder / INDEX_FILE
    if not index.exists():
        return [folder / WHOLE_FILE]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelLoadError(f"{index} has no weight_map. Download the model again.")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ModelLoadError(f"{index} names {name}, which lies outside the model's folder.")
    return [folder / name for name in names]


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    paths = weight_files(folder)
    if not paths[0].exists() and any(folder.glob("pytorch_model*.bin")):
        raise ModelLoadError(
            f"{folder} holds only pickled weights, which can run code when they are read. "
            "Save the model as safetensors."
        )
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        require_real_file(path)
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118 - the file is not a mapping
                if name in tensors:
                    raise ModelLoadError(f"{name} is in both {tensors[name].path} and {path}.")
                view = file.get_slice(name)
                shape = tuple(view.get_shape())
                tensors[name] = StoredTensor(name, path, shape, view.get_dtype().lower())
    return tensors


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise ModelLoadError(
            f"{path} is damaged or cut short ({error}). Delete it and download it again."
        ) from None
