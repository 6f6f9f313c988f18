"""Packed weights on disk.

An entry is a header, the bytes as they lie in memory, a table of ranges, and the model's path as a
label. Each vector, matrix and member of a stack has a range with its own checksum, so one expert
can be read and checked without the others.
"""

import contextlib
import logging
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from io import BufferedReader
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.system.storage import home, write_atomically

logger = logging.getLogger(__name__)

VERSION = 4
"""Raise this with any change to the file or to the layouts in `packing`."""
_MAGIC = b"TMPACKED"
# It fills a cache line, so the weights are aligned in the file as they are in memory.
_HEADER = struct.Struct("<8sQQQ32x")  # magic, version, bytes of weights, number of ranges
_RANGE = struct.Struct("<QQ16s")  # start and end among the weights, XXH3-128 of those bytes
# Small enough to be checked while it is still in the processor's cache.
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class Entry:
    path: Path
    model: str | None
    """Where it was packed from. None for an entry of another version, or a damaged one."""


def list_entries() -> list[Entry]:
    return [Entry(path, _label(path)) for path in sorted(folder().glob("v*.bin"))]


def _label(path: Path) -> str | None:
    with (
        contextlib.suppress(OSError, ValueError, OverflowError, struct.error),
        path.open("rb") as file,
    ):
        magic, version, size, ranges = _HEADER.unpack(file.read(_HEADER.size))
        if (magic, version) == (_MAGIC, VERSION):
            file.seek(_HEADER.size + size + ranges * _RANGE.size)
            return file.read(_READ_BYTES).decode() or None
    return None


def folder() -> Path:
    return home() / "packed"


def entry_path(key: str) -> Path:
    return folder() / f"v{VERSION}-{key}.bin"


def read(key: str, into: NDArray[np.uint8], range_ends: Sequence[int], model: str) -> bool:
    """Fill `into` and return True, if a sound entry with these ranges exists."""
    path = entry_path(key)
    try:
        with path.open("rb") as file:
            is_sound = _read_checked(file, into.data, range_ends)
            label_start = file.tell()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        logger.warning("%s cannot be read (%s); packing the weights again.", path, error.strerror)
        return False
    if not is_sound:
        logger.warning("%s is damaged; packing the weights again.", path)
        return False
    with contextlib.suppress(OSError):  # Pruning goes by this time, and by the label.
        path.touch()
        if not os.path.exists(_label(path) or ""):
            with path.open("r+b") as file:
                file.seek(label_start)
                file.write(model.encode(errors="backslashreplace"))
                file.truncate()
    return True


def _read_checked(file: BufferedReader, into: memoryview, range_ends: Sequence[int]) -> bool:
    if file.read(_HEADER.size) != _HEADER.pack(_MAGIC, VERSION, len(into), len(range_ends)):
        return False
    table = bytearray()
    for start, end in pairwise([0, *range_ends]):
        checksum = xxhash.xxh3_128()
        for position in range(start, end, _READ_BYTES):
            piece = into[position : min(end, position + _READ_BYTES)]
            file.readinto(piece)
            checksum.update(piece)
        table += _RANGE.pack(start, end, checksum.digest())
    # A file that ends early has no table left.
    return file.read(len(table)) == table


def write(key: str, data: NDArray[np.uint8], range_ends: Sequence[int], model: str) -> bool:
    path = entry_path(key)
    try:
        with write_atomically(path) as file:
            file.write(_HEADER.pack(_MAGIC, VERSION, len(data), len(range_ends)))
            file.write(data.data)
            for start, end in pairwise([0, *range_ends]):
                file.write(_RANGE.pack(start, end, xxhash.xxh3_128_digest(data.data[start:end])))
            file.write(model.encode(errors="backslashreplace"))
    except OSError as error:
        logger.warning(
            "The packed weights cannot be saved in %s (%s), so the next start will pack them "
            "again. TOKENMILL_HOME moves the cache.",
            path.parent,
            error.strerror,
        )
        return False
    return True
