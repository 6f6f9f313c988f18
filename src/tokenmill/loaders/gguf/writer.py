"""Writes a GGUF file, one tensor at a time."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, GGUFWriter, LlamaFileType
from numpy.typing import NDArray

from tokenmill.loaders.gguf.blocks import BLOCK_TYPES
from tokenmill.loaders.gguf.settings import FORMAT_VERSION, VERSION_KEY
from tokenmill.quant.bits import Bytes
from tokenmill.quant.formats import FLOATS, Format, Matrix
from tokenmill.quant.recipes import Q8
from tokenmill.system.progress import progress_bar
from tokenmill.system.storage import replacing

_TYPES = {
    kind.format: GGMLQuantizationType[name] for name, kind in BLOCK_TYPES.items() if kind.encode
}
_TYPES |= {format: GGMLQuantizationType[name.upper()] for name, format in FLOATS.items()}
_VALUE_TYPES = {
    str: GGUFValueType.STRING,
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    list: GGUFValueType.ARRAY,
}
_QUANTIZATION_VERSION = 2


@dataclass(frozen=True)
class OutputTensor:
    name: str
    shape: tuple[int, ...]
    """[rows] for a vector or [rows, columns] for a matrix, after [members] for a stack."""
    format: Format
    slabs: Callable[[], Iterable[Matrix]]
    row_places: NDArray[np.intp] | None = None
    """Where each row goes, if they do not stay in order."""

    @property
    def size(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[_TYPES[self.format]]
        return math.prod(self.shape) // block * block_bytes


def fitting_format(wanted: Format, columns: int) -> Format:
    """`wanted` if rows of so many columns are whole blocks of it, or else a finer format."""
    choices = (wanted, Q8, FLOATS["f16"])
    return next(format for format in choices if columns % GGML_QUANT_SIZES[_TYPES[format]][0] == 0)


def write_gguf(
    path: Path,
    architecture: str,
    format: Format,
    metadata: Mapping[str, Any],
    tensors: Sequence[OutputTensor],
) -> None:
    """`path` gets the whole file, or stays as it was."""
    writer = GGUFWriter(None, architecture)
    kind = _TYPES[format].name
    general = {
        "general.name": path.stem,
        "general.file_type": int(LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"]),
        "general.quantization_version": _QUANTIZATION_VERSION,
        VERSION_KEY: FORMAT_VERSION,
    }
    for key, value in (general | dict(metadata)).items():
        is_signed = key == "general.sampling.top_k"
        writer.add_key_value(
            key, value, GGUFValueType.INT32 if is_signed else _VALUE_TYPES[type(value)]
        )
    for tensor in tensors:
        # The NumPy type only tells the library that the shape counts weights, and not bytes.
        weights = np.dtype(np.float32)
        writer.add_tensor_info(
            tensor.name, tensor.shape, weights, tensor.size, _TYPES[tensor.format]
        )
    with replacing(path) as partial, closing(writer):
        writer.write_header_to_file(partial)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress_bar("Converting", sum(tensor.size for tensor in tensors), "B") as bar:
            for tensor in tensors:
                writer.write_tensor_data(_encode(tensor, bar.update))


def _encode(tensor: OutputTensor, advance: Callable[[int], object]) -> Bytes:
    kind = _TYPES[tensor.format]
    data, start = np.empty(tensor.size, np.uint8), 0
    for slab in tensor.slabs():
        encoded = slab.codes
        if kind.name in BLOCK_TYPES:
            encoded = BLOCK_TYPES[kind.name].write(slab, GGML_QUANT_SIZES[kind][0])
        rows, own = np.ascontiguousarray(encoded).view(np.uint8), slice(start, start + len(slab))
        places = own if tensor.row_places is None else tensor.row_places[own]
        data.reshape(-1, rows.shape[1])[places] = rows
        start += len(slab)
        advance(encoded.nbytes)
    return data
