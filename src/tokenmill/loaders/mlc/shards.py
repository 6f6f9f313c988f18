"""The index of an MLC folder, and the shards of raw bytes that it lists."""

import hashlib
import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.loaders.arrays import ITEM_BYTES, StoredArray
from tokenmill.loaders.files import (
    damaged,
    read_blocks,
    read_json,
    require_inside,
    require_real_file,
)

MLC_CONFIG_FILE = "mlc-chat-config.json"
INDEX_FILES = ("tensor-cache.json", "ndarray-cache.json")

_DTYPES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "uint32": "i32",  # Words of codes, as in safetensors.
    "int8": "i8",
    **dict.fromkeys(("float8_e4m3fn", "e4m3_float8"), "e4m3"),
    **dict.fromkeys(("float8_e5m2", "e5m2_float8"), "e5m2"),
}


@dataclass(frozen=True)
class Shard:
    name: str
    path: Path
    size: int
    md5: str | None
    arrays: list[StoredArray]

    def check_size(self) -> None:
        require_real_file(self.path)
        if (actual := self.path.stat().st_size) != self.size:
            raise damaged(self.path, f"it has {actual} bytes, and the index says {self.size}")

    def check_content(self) -> None:
        if self.md5 is None:
            return
        checksum = hashlib.md5(usedforsecurity=False)
        for block in read_blocks(self.path):
            checksum.update(block)
        if checksum.hexdigest() != self.md5.lower():
            raise damaged(self.path, "its checksum is not the one in the index")


def index_name(names: Collection[str]) -> str:
    return next((name for name in INDEX_FILES if name in names), INDEX_FILES[0])


def read_index(index: Path) -> list[Shard]:
    try:
        return [_shard(index, record) for record in read_json(index)["records"]]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(index, f"its records are malformed: {error!r}") from None


def _shard(index: Path, record: dict[str, Any]) -> Shard:
    name = require_inside(str(record["dataPath"]), index)
    path, size, md5 = index.parent / name, _count(record["nbytes"]), record.get("md5sum")
    arrays = [_array(path, entry) for entry in record["records"]]
    for array in arrays:
        if array.offset + array.size > size:
            raise damaged(index, f"{array.name} lies beyond the end of {name}")
    return Shard(name, path, size, str(md5) if md5 else None, arrays)


def _array(path: Path, entry: dict[str, Any]) -> StoredArray:
    dtype = _DTYPES.get(entry["dtype"], str(entry["dtype"]))
    # Every tensor has this label, but only float32 ones were halved.
    if dtype == "f32" and entry.get("format") == "f32-to-bf16":
        dtype = "bf16"
    name, size = str(entry["name"]), _count(entry["nbytes"])
    shape = tuple(map(_count, entry["shape"]))
    if dtype in ITEM_BYTES and size != math.prod(shape) * ITEM_BYTES[dtype]:
        raise ValueError(f"{name} has {size} bytes, which do not fit its shape")
    return StoredArray(name, path, _count(entry["byteOffset"]), size, shape, dtype)


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is no count")
    return value
