"""Packed weights on disk. An entry is a header, the bytes as they lie in memory, and a label."""

import contextlib
import logging
import os
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.contracts.storage import home, write_atomically

logger = logging.getLogger(__name__)

VERSION = 2
"""Raise this with any change to the file or to the layouts in `packing`."""
_MAGIC = b"TMPACKED"
_HEADER = struct.Struct("<8sQQ16s")  # magic, version, size, checksum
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
        magic, version, size, _ = _HEADER.unpack(file.read(_HEADER.size))
        file.seek(_HEADER.size + size)
        if (magic, version) == (_MAGIC, VERSION):
            return file.read(_READ_BYTES).decode() or None
    return None


def folder() -> Path:
    return home() / "packed"


def entry_path(key: str) -> Path:
    return folder() / f"v{VERSION}-{key}.bin"


def read(key: str, into: NDArray[np.uint8], model: str) -> bool:
    """Fill `into` and return True, if a sound entry exists."""
    path = entry_path(key)
    checksum = xxhash.xxh3_128()
    size = 0
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            for start in range(0, len(into), _READ_BYTES):
                piece = into[start : start + _READ_BYTES].data
                size += file.readinto(piece)
                checksum.update(piece)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        logger.warning("%s cannot be read (%s); packing the weights again.", path, error.strerror)
        return False
    if size != len(into) or header != _HEADER.pack(_MAGIC, VERSION, size, checksum.digest()):
        logger.warning("%s is damaged; packing the weights again.", path)
        return False
    with contextlib.suppress(OSError):  # Pruning goes by this time, and by the label.
        path.touch()
        if not os.path.exists(_label(path) or ""):
            with path.open("r+b") as file:
                file.seek(_HEADER.size + size)
                file.write(model.encode(errors="backslashreplace"))
                file.truncate()
    return True


def write(key: str, data: NDArray[np.uint8], model: str) -> bool:
    path = entry_path(key)
    try:
        with write_atomically(path) as file:
            file.write(_HEADER.pack(_MAGIC, VERSION, len(data), xxhash.xxh3_128_digest(data.data)))
            file.write(data.data)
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
