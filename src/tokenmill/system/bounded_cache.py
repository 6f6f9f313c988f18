"""A cache that is bounded by the bytes of its values."""

import threading
from collections import OrderedDict
from collections.abc import Container, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class BoundedCache(Generic[Value]):
    """Drops the value that was used longest ago. Any thread may use it."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._bytes = 0
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Value, size: int, spared: Container[Hashable] = ()) -> None:
        """The value is not kept where that would drop one of the `spared` keys.

        A caller that cycles through more values than fit would otherwise never get a hit.
        """
        with self._lock:
            if key in self._entries or size > self._most_bytes:
                return
            while self._bytes + size > self._most_bytes:
                if (oldest := next(iter(self._entries))) in spared:
                    return
                self._bytes -= self._entries.pop(oldest)[1]
            self._entries[key] = value, size
            self._bytes += size
