"""A sparse copy of a remote model: enough to plan and size it, with zeros for its weights."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tokenmill.loaders.gguf.header import read_header
from tokenmill.loaders.huggingface.safetensors_files import list_arrays

# A GGUF file does not state its header's length. One with 260,000 tokens takes about 16 MB.
GGUF_HEADER_BYTES = 32 * 2**20
_LENGTH_BYTES = 8
_MLC_SHARD = re.compile(r"params_shard_\d+\.bin")
# The tensors whose values decide a plan: GPTQ's groups and zero points, and GGUF's RoPE factors.
_READ_WHEN_PLANNING = re.compile(r"\.(g_idx|qzeros)$|^rope_")
_PARALLEL_READS = 16


def copy_outline(system: Any, path: str, target: Path) -> None:
    """`system` is one of fsspec's. A file that holds no weights is copied whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    kind, size = target.suffix.lower(), system.size(path)
    if kind not in (".safetensors", ".gguf") and not _MLC_SHARD.fullmatch(target.name):
        target.write_bytes(system.cat_file(path))
        return
    if size is None:
        raise OSError(f"the server does not tell the size of {target.name}")

    def read(start: int, length: int) -> bytes:
        return bytes(system.cat_file(path, start, min(size, start + length)))

    def copy(start: int, length: int) -> None:
        with target.open("r+b") as file:
            file.seek(start)
            file.write(read(start, length))

    with target.open("wb") as file:
        file.truncate(size)
    if kind == ".safetensors":
        copy(0, _LENGTH_BYTES + int.from_bytes(read(0, _LENGTH_BYTES), "little"))
        arrays = list(list_arrays(target))
    elif kind == ".gguf":
        copy(0, GGUF_HEADER_BYTES)
        _, arrays = read_header(target)
    else:
        return
    needed = [array for array in arrays if _READ_WHEN_PLANNING.search(array.name)]
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        list(pool.map(lambda array: copy(array.offset, array.size), needed))
