"""What a tier needs of its storage, and the form of an entry there."""

import struct
import threading
from collections.abc import Sequence
from typing import Protocol

import xxhash

VERSION = 1
"""Raise this with any change to the entries or to the layout of a page."""
_MAGIC = b"TMKVPAGE"
_HEADER = struct.Struct("<8sQ16s")  # magic, version, checksum of the key and the page


class Store(Protocol):
    """A thread-safe key-value store that evicts by itself, and raises OSError where it fails."""

    @property
    def name(self) -> str: ...

    @property
    def capacity(self) -> float:
        """The bytes that it is sure to keep."""

    def has(self, keys: Sequence[str]) -> list[bool]: ...

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, entry: bytes) -> None: ...

    def touch(self, keys: Sequence[str]) -> None:
        """Mark them as just used, the last as the latest."""

    def discard(self, key: str) -> None: ...


class Entry:
    """A page on its way to the tiers, which share one sealed copy of it."""

    def __init__(self, key: str, page: memoryview) -> None:
        self.key = key
        self.page = page
        self._sealed: bytes | None = None
        self._lock = threading.Lock()

    def sealed(self) -> bytes:
        with self._lock:
            if self._sealed is None:
                self._sealed = _header(self.key, self.page) + self.page
            return self._sealed


def unseal(key: str, entry: bytes) -> memoryview | None:
    """The page within a stored entry, or None if its checksum is wrong."""
    page = memoryview(entry)[_HEADER.size :]
    return page if entry[: _HEADER.size] == _header(key, page) else None


def _header(key: str, page: memoryview) -> bytes:
    checksum = xxhash.xxh3_128(key.encode())
    checksum.update(page)
    return _HEADER.pack(_MAGIC, VERSION, checksum.digest())
