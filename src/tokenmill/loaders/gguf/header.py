"""Reads a GGUF file's metadata and its list of tensors.

The gguf package's reader takes seconds over a vocabulary, and trusts a file's declared sizes.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from gguf import GGML_QUANT_SIZES, GGUFValueType

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import StoredArray
from tokenmill.loaders.files import damaged, require_real_file

Value = TypeVar("Value")

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
# By the number of their type.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
# By number: the name, and a block's weights and bytes. The gguf package lacks the newest.
_TENSOR_TYPES = {
    **{int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()},
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
    42: ("Q2_0", 64, 18),
    43: ("E4M3", 1, 1),
}
_LENGTH = struct.Struct("<Q")
_MOST_DIMENSIONS = 4
_DEEPEST_ARRAY = 4


@dataclass(frozen=True)
class Metadata:
    path: Path
    values: dict[str, Any]

    def get(self, key: str, kind: type[Value]) -> Value | None:
        value = self.values.get(key)
        if value is None or type(value) is kind:
            return value
        raise damaged(self.path, f"{key} is not of the type {kind.__name__}")

    def require(self, key: str, kind: type[Value]) -> Value:
        if (value := self.get(key, kind)) is None:
            raise damaged(self.path, f"it has no {key}")
        return value

    def items(self, key: str, kind: type[Value], count: int | None = None) -> list[Value]:
        values: list[Value] = self.require(key, list)
        if (values and type(values[0]) is not kind) or count not in (None, len(values)):
            raise damaged(self.path, f"{key} is not a list of {count or 'some'} {kind.__name__}")
        return values


def as_written(value: Any) -> Any:
    """Undoes the widening of float32, so that 0.7 is again the number that was saved."""
    if isinstance(value, list):
        return list(map(as_written, value))
    return float(f"{value:.7g}") if type(value) is float else value


def read_header(path: Path) -> tuple[Metadata, list[StoredArray]]:
    require_real_file(path)
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ModelLoadError(
                f"{path} is not a GGUF file. Give one, or the folder that holds config.json."
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Reader(path, data).read()


class _Reader:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = len(_MAGIC)

    def read(self) -> tuple[Metadata, list[StoredArray]]:
        (version,) = self._numbers("I")
        if version not in _VERSIONS:
            kind = "big-endian" if version > 0xFFFF else f"of version {version}"
            raise ModelLoadError(f"{self._path} is a GGUF file {kind}. Convert the model again.")
        tensor_count, key_count = self._numbers("Q", 2)
        metadata = Metadata(self._path, {})
        for _ in range(key_count):
            key = self._strings(1)[0]
            metadata.values[key] = self._values(self._numbers("I")[0], 1, 0)[0]
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", int) or 32
        if alignment < 0 or alignment & (alignment - 1):
            raise damaged(self._path, f"its alignment is {alignment}")
        start = -(-self._position // alignment) * alignment
        return metadata, [self._array(start, *entry) for entry in entries]

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self._strings(1)[0]
        (dimensions,) = self._numbers("I")
        if not 0 < dimensions <= _MOST_DIMENSIONS:
            raise damaged(self._path, f"{name[:80]!r} has {dimensions} dimensions")
        shape = tuple(reversed(self._numbers("Q", dimensions)))
        return name, shape, self._numbers("I")[0], self._numbers("Q")[0]

    def _array(
        self, start: int, name: str, shape: tuple[int, ...], number: int, offset: int
    ) -> StoredArray:
        if number not in _TENSOR_TYPES:
            raise ModelLoadError(
                f"{self._path}: {name[:80]!r} has the unknown tensor type {number}. "
                "Use a file of another quantization."
            )
        kind, block, block_bytes = _TENSOR_TYPES[number]
        if shape[-1] % block:
            raise damaged(self._path, f"the rows of {name[:80]!r} are not whole {kind} blocks")
        size = math.prod(shape) // block * block_bytes
        if start + offset + size > len(self._data):
            raise damaged(self._path, f"{name[:80]!r} lies beyond its end")
        dtype = kind.lower() if block == 1 else kind
        return StoredArray(name, self._path, start + offset, size, shape, dtype)

    def _values(self, kind: int, count: int, depth: int) -> list[Any]:
        if kind in _SCALARS:
            return self._numbers(_SCALARS[kind], count)
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind != GGUFValueType.ARRAY or depth == _DEEPEST_ARRAY:
            raise damaged(self._path, f"its metadata has a value of the type {kind}")
        return [
            self._values(self._numbers("I")[0], self._numbers("Q")[0], depth + 1)
            for _ in range(count)
        ]

    def _numbers(self, code: str, count: int = 1) -> list[Any]:
        start = self._advance(count * struct.calcsize(f"<{code}"))
        return list(struct.unpack_from(f"<{count}{code}", self._data, start))

    def _strings(self, count: int) -> list[str]:
        # A vocabulary has up to a million, so the loop calls no method of this class.
        data, end, length_at = self._data, self._position, _LENGTH.unpack_from
        size, strings = len(data), []
        for _ in range(count):
            start = end + 8
            end = start if start > size else start + length_at(data, end)[0]
            if end > size:
                break
            strings.append(data[start:end].decode("utf-8", "replace"))
        self._advance(end - self._position)
        return strings

    def _advance(self, size: int) -> int:
        start, self._position = self._position, self._position + size
        if self._position > len(self._data):
            raise damaged(self._path, "its header declares more than the file holds")
        return start
