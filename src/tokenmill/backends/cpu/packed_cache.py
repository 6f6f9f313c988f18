"""Packed weights on disk.

An entry is a header, the bytes as they lie in memory, and a table of ranges. Each vector, matrix
and member of a stack has a range with its own checksum, so one expert can be checked alone.

Processes map an entry, so it is never written to once it has its name. What changes is in its
label, a file in another folder. The label holds the model's path, and each load touches it.
"""

import contextlib
import errno
import logging
import mmap
import os
import shutil
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from tokenmill.native import _native
from tokenmill.quant.bits import Bytes
from tokenmill.system import files, host
from tokenmill.system.huge_pages import HUGE_PAGE, allocating_pages, ask_for_huge_pages
from tokenmill.system.storage import (
    exclusively,
    locked_bytes,
    packed_folder,
    remove_abandoned,
    write_atomically,
)

logger = logging.getLogger(__name__)

VERSION = 5
"""Raise this with any change to the file or to the layouts in `packing`."""
_MAGIC = b"TMPACKED"
# It fills a cache line, so the weights are aligned in the file as they are in memory.
_HEADER = struct.Struct("<8sQQQ32x")  # magic, version, bytes of weights, number of ranges
_RANGE = struct.Struct("<QQ16s")  # start and end among the weights, XXH3-128 of those bytes
# Small enough to be checked while it is still in the processor's cache.
_READ_BYTES = 1 << 20
_BYTES_A_FLUSH = 16 * HUGE_PAGE
# A file's times move in ticks of up to two seconds. A later write must get another time.
_BACKDATED_SECONDS = 2


@dataclass(frozen=True)
class Entry:
    path: Path
    model: str | None
    """Where it was packed from. None for an entry of another version, or one without a label."""
    last_used: float


def list_entries() -> list[Entry]:
    return list(map(_listed, sorted(folder().glob("v*.bin"))))


def _listed(path: Path) -> Entry:
    if path.name.startswith(f"v{VERSION}-"):
        with contextlib.suppress(OSError):
            label = label_path(path)
            return Entry(path, os.fsdecode(label.read_bytes()) or None, label.stat().st_mtime)
    return Entry(path, None, 0)


def remove(path: Path) -> None:
    """Processes that have mapped the entry keep running, and its space is free when they end."""
    path.unlink(missing_ok=True)
    label_path(path).unlink(missing_ok=True)


def relabel(path: Path, model: str) -> None:
    """Gives the entry to another model with the same weights."""
    label_path(path).write_bytes(os.fsencode(model))


def folder() -> Path:
    return packed_folder()


def entry_path(key: str) -> Path:
    return folder() / f"v{VERSION}-{key}.bin"


def label_path(entry: Path) -> Path:
    return entry.parent.with_name("labels") / entry.stem


def is_mapped(model: str, range_ends: Sequence[int]) -> bool:
    """Whether a process holds all of an entry with this label and size in memory."""
    for entry in list_entries():
        with contextlib.suppress(OSError), entry.path.open("rb") as file:
            if entry.model == model and _has_shape(file, range_ends) and locked_bytes(entry.path):
                return True
    return False


@contextlib.contextmanager
def using(path: Path, model: str) -> Iterator[None]:
    """Labels the entry, and makes others wait, so that two processes pack once and share a file."""
    label = label_path(path)
    remove_abandoned(path.parent)
    with exclusively(label, f"another process is packing {model}"):
        with contextlib.suppress(OSError):
            if not os.path.exists(label.read_bytes()):
                label.write_bytes(os.fsencode(model))
            label.touch()
        yield


class MappedEntry:
    """An entry's bytes in the page cache, which all processes share."""

    def __init__(self, file: IO[bytes], range_ends: Sequence[int]) -> None:
        self.path = Path(file.name)
        self.mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        whole = np.frombuffer(self.mapping, np.uint8)
        self.watcher = _native.MappedFile(whole, files.native_handle(file.fileno()), file.name)
        self.block = whole[_HEADER.size : _HEADER.size + _size(range_ends)]
        self._table = whole[_HEADER.size + len(self.block) :].tobytes()
        self._ranges = list(pairwise([0, *range_ends]))

    def is_sound(self, index: int) -> bool:
        start, end = self._ranges[index]
        checksum = xxhash.xxh3_128()
        checksum.update(self.block[start:end].data)  # Unlike one call, it always frees the GIL.
        record = _RANGE.pack(start, end, checksum.digest())
        return self._table.startswith(record, index * _RANGE.size)

    def are_sound(self, indices: Sequence[int], threads: int) -> bool:
        shares = [indices[thread::threads] for thread in range(threads)]
        with ThreadPoolExecutor(threads) as pool:
            return all(pool.map(lambda share: all(map(self.is_sound, share)), shares))

    def pager(self, experts: Sequence[int], most_bytes: int) -> _native.ExpertPager:
        """Keeps so many bytes of these ranges resident, and checks each at its first use."""

        def verify(expert: int) -> None:
            if not self.is_sound(experts[expert]):
                with contextlib.suppress(OSError):
                    self.path.unlink()
                raise RuntimeError(f"{self.path} is damaged. Load the model again to rebuild it.")

        ranges = np.array([self._ranges[index] for index in experts], np.uint64)
        # The buffers and the KV cache will take some of what is free now.
        cached = max(0, host.available_memory() - most_bytes) // 2
        return _native.ExpertPager(self.watcher, ranges + _HEADER.size, most_bytes, cached, verify)


def open_mapped(path: Path, range_ends: Sequence[int], is_paged: bool) -> MappedEntry | None:
    """None if there is no entry of this shape. The checksums are left to the caller."""
    with _reading(path), open(path, "rb", opener=files.open_movable) as file:
        if not _has_shape(file, range_ends):
            warn_of_damage(path)
            return None
        with contextlib.suppress(OSError):
            if is_paged:  # A cached huge page would be mapped whole, with all of its experts.
                files.drop_cached_pages(file)
            else:  # For `locked_bytes`. The lock lasts as long as the mapping.
                files.lock(file.fileno(), is_shared=True)
        mapped = MappedEntry(file, range_ends)
        if not is_paged:
            ask_for_huge_pages(mapped.mapping)
        return mapped
    return None


def read(path: Path, into: Bytes, range_ends: Sequence[int]) -> bool:
    """Fill `into` and return True, if a sound entry with these ranges exists."""
    with _reading(path), open(path, "rb", opener=files.open_movable) as file:
        if _has_shape(file, range_ends):
            table = bytearray()
            for start, end in pairwise([0, *range_ends]):
                checksum = xxhash.xxh3_128()
                for position in range(start, end, _READ_BYTES):
                    piece = into.data[position : min(end, position + _READ_BYTES)]
                    file.readinto(piece)
                    checksum.update(piece)
                table += _RANGE.pack(start, end, checksum.digest())
            if file.read() == table:
                return True
        warn_of_damage(path)
    return False


def warn_of_damage(path: Path) -> None:
    logger.warning("%s is damaged; packing the weights again.", path)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        logger.warning("%s cannot be read (%s); packing the weights again.", path, error.strerror)


def _size(range_ends: Sequence[int]) -> int:
    return range_ends[-1] if range_ends else 0


def _header(range_ends: Sequence[int]) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, _size(range_ends), len(range_ends))


def _file_size(range_ends: Sequence[int]) -> int:
    return _HEADER.size + _size(range_ends) + len(range_ends) * _RANGE.size


def _has_shape(file: IO[bytes], range_ends: Sequence[int]) -> bool:
    has_size = os.fstat(file.fileno()).st_size == _file_size(range_ends)
    return has_size and file.read(_HEADER.size) == _header(range_ends)


def write(
    path: Path, pieces: Iterable[Bytes], range_ends: Sequence[int], is_paged: bool = False
) -> None:
    """No piece spans two ranges. Raises OSError, before it takes a piece if the disk is too full.

    The file of a paged model is flushed as it grows, or its unwritten pages would fill the memory.
    """
    path.unlink(missing_ok=True)  # It is damaged, and its space may be needed.
    with write_atomically(path) as file, contextlib.ExitStack() as stack:
        if shutil.disk_usage(path.parent).free < _file_size(range_ends):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if not is_paged:
            stack.enter_context(allocating_pages(file, _file_size(range_ends)))
        for chunk in _in_huge_pages(_content(pieces, range_ends)):
            file.write(chunk)
            if file.tell() % _BYTES_A_FLUSH == 0 and is_paged:
                files.drop_cached_pages(file)
            with contextlib.suppress(OSError):  # Those who wait for this entry see it progress.
                os.utime(label_path(path))
        file.flush()
        os.utime(file.name, (time.time() - _BACKDATED_SECONDS,) * 2)


def _content(pieces: Iterable[Bytes], range_ends: Sequence[int]) -> Iterator[memoryview]:
    yield memoryview(_header(range_ends))
    table, remaining = bytearray(), iter(pieces)
    for start, end in pairwise([0, *range_ends]):
        checksum, position = xxhash.xxh3_128(), start
        while position < end:
            piece = next(remaining).data
            checksum.update(piece)
            position += len(piece)
            yield piece
        assert position == end, "the loader gave another number of rows than it stated"
        table += _RANGE.pack(start, end, checksum.digest())
    yield memoryview(table)


def _in_huge_pages(pieces: Iterable[memoryview]) -> Iterator[memoryview]:
    """Linux caches a file in pages no larger than its writes, and maps only whole huge ones so."""
    page, filled = np.empty(HUGE_PAGE, np.uint8), 0
    for piece in pieces:
        rest = np.frombuffer(piece, np.uint8)
        while len(rest):
            count = min(len(rest), HUGE_PAGE - filled)
            page[filled : filled + count] = rest[:count]
            filled, rest = filled + count, rest[count:]
            if filled == HUGE_PAGE:
                yield page.data
                filled = 0
    yield page.data[:filled]
