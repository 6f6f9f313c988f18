"""Entries in host memory."""

import threading
from collections import OrderedDict
from collections.abc import Sequence


class MemoryStore:
    name = "host memory"

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._size = 0
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.RLock()

    def has(self, keys: Sequence[str]) -> list[bool]:
        return [key in self._entries for key in keys]

    def get(self, key: str) -> bytes | None:
        return self._entries.get(key)

    def put(self, key: str, entry: bytes) -> None:
        with self._lock:
            self.discard(key)
            self._entries[key] = entry
            self._size += len(entry)
            while self._size > self.capacity:
                self.discard(next(iter(self._entries)))

    def touch(self, keys: Sequence[str]) -> None:
        with self._lock:
            for key in filter(self._entries.__contains__, keys):
                self._entries.move_to_end(key)

    def discard(self, key: str) -> None:
        with self._lock:
            self._size -= len(self._entries.pop(key, b""))
