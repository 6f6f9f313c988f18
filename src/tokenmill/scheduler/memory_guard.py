"""Keeps a KV cache within the host's memory, which other engines and programs draw on too.

A page takes memory only once it is written, and what was free at start-up may be gone by then.
Every engine that follows these rules leaves memory free, so they need not know of each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tokenmill.scheduler.page_pool import PagePool
from tokenmill.system import host


@dataclass(frozen=True)
class SharedMemory:
    """Describes a KV cache for which no memory was set aside."""

    page_bytes: tuple[int, ...]
    """Of each state group."""
    assured_pages: tuple[int, ...]
    """Each group takes so many pages whatever is free."""
    reserve: int
    """The bytes that even running sequences leave free."""


class MemoryGuard:
    def __init__(self, shared: SharedMemory, pools: Sequence[PagePool]) -> None:
        self._shared = shared
        self._pools = pools
        self._room: int | None = None
        for group, pool in enumerate(pools):
            pool.may_grow_for_cache = partial(self._may_grow_for_cache, group)

    def start_step(self) -> None:
        """The free memory is read at most once in a step."""
        self._room = None

    def is_exhausted(self, group: int) -> bool:
        """Whether the group must write no further blank page."""
        if self._pools[group].written < self._shared.assured_pages[group]:
            return False
        return self._read_room() - self._written_bytes() < self._shared.reserve

    def _may_grow_for_cache(self, group: int) -> bool:
        """Idle pages are spared only while more memory stays free than the whole cache takes."""
        if self._pools[group].claimed < self._shared.assured_pages[group]:
            return True
        claimed = self._bytes([pool.claimed for pool in self._pools])
        return self._read_room() - claimed > max(claimed, self._shared.reserve)

    def _read_room(self) -> int:
        """The bytes that would be free without this cache."""
        if self._room is None:
            self._room = host.available_memory() + self._written_bytes()
        return self._room

    def _written_bytes(self) -> int:
        return self._bytes([pool.written for pool in self._pools])

    def _bytes(self, pages: Sequence[int]) -> int:
        return sum(size * count for size, count in zip(self._shared.page_bytes, pages, strict=True))
