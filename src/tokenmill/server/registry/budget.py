"""The memory that the models of one process share."""

import asyncio
import contextlib
import time
from collections.abc import Collection
from itertools import takewhile

from tokenmill.catalog.schema import ModelEntry
from tokenmill.contracts.errors import ConfigError
from tokenmill.loading.sizing import MemoryQuota
from tokenmill.server.errors import RETRY_SOON, ApiError
from tokenmill.server.registry.instance import Instance
from tokenmill.server.registry.shares import MOST_SHARES, estimated_bytes, window_share
from tokenmill.system import host
from tokenmill.system.process_memory import resident_bytes
from tokenmill.system.progress import readable_size

_DEFAULT_SHARE = 0.85
# Bytes that are kept free for the one model that is being read and packed.
_WORKING_ROOM = 100_000_000
# Looking at the files of more models than this would delay each load.
_MOST_WEIGHED = 32
# After this long a busy model gets no new requests, or steady traffic would keep it for ever.
_SECONDS_BEFORE_EVICTING_BUSY = 2.0
_LONGEST_WAIT_SECONDS = 600.0


class Budget:
    """Admits models while their sizes fit `total` bytes, and evicts the least recently used."""

    def __init__(self, total: int | None) -> None:
        own, available = resident_bytes(), host.available_memory()
        self.total = total or own + int(_DEFAULT_SHARE * available)
        self._is_given = total is not None
        self.for_models = self.total - own - _WORKING_ROOM
        self._changed = asyncio.Event()
        self._waiting: dict[Instance, int] = {}
        if self.for_models <= 0:
            raise ConfigError(
                f"The memory budget is {readable_size(self.total)}, and the server needs "
                f"{readable_size(own + _WORKING_ROOM)} without a model."
            )
        if self.total > own + available:
            raise ConfigError(
                f"The memory budget is {readable_size(self.total)}, and only "
                f"{readable_size(own + available)} are available."
            )

    def quota(self, entry: ModelEntry, others: Collection[ModelEntry]) -> MemoryQuota:
        """It reads the disk. A model that is not there yet counts as being as large as this one."""
        most = self.for_models
        equal_share = most // min(1 + len(others), MOST_SHARES)
        if not 0 < len(others) < _MOST_WEIGHED or (own := estimated_bytes(entry)) is None:
            return MemoryQuota(most, equal_share, is_set_aside=self._is_given)
        sizes = [estimated_bytes(other) or own for other in others]
        return MemoryQuota(most, equal_share, window_share(own, sizes, most), self._is_given)

    def notice_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def has_room(self, size: int, instances: Collection[Instance]) -> bool:
        """Whether `size` bytes fit, without the room that is being made for waiting models."""
        return self._has_room(size, instances, sum(self._waiting.values()))

    async def make_room(self, asker: Instance, size: int, instances: Collection[Instance]) -> bool:
        """Retire the least recently used models, and wait until `size` bytes are free.

        Returns False as soon as no request wants the asker any more.
        """
        start = time.monotonic()
        self._waiting[asker] = size
        try:
            while asker.users:
                earlier = list(takewhile(lambda other: other is not asker, self._waiting))
                if self._has_room(size, instances, sum(map(self._waiting.__getitem__, earlier))):
                    return True
                waited = time.monotonic() - start
                if waited > _LONGEST_WAIT_SECONDS:
                    message = "The models that fill the memory budget are still busy."
                    raise ApiError(503, message, code="no_room", headers=RETRY_SOON)
                if not earlier:
                    self._retire_for(size, instances, waited >= _SECONDS_BEFORE_EVICTING_BUSY)
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _SECONDS_BEFORE_EVICTING_BUSY)
            return False
        finally:
            del self._waiting[asker]
            self.notice_change()

    def _has_room(self, size: int, instances: Collection[Instance], promised: int) -> bool:
        held = sum(instance.size for instance in instances)
        staying = sum(instance.size for instance in instances if not instance.is_retired)
        return max(held, staying + promised) + size <= self.for_models

    def _retire_for(self, size: int, instances: Collection[Instance], busy_too: bool) -> None:
        """Retire models to free `size` bytes. Idle ones go only if that frees enough."""
        holders = sorted(
            (instance for instance in instances if instance.size),
            key=lambda one: (one.users > 0, not one.is_retired, one.last_used),
        )
        lacking = sum(instance.size for instance in holders) + size - self.for_models
        leaving = []
        for instance in holders:
            if lacking > 0:
                leaving.append(instance)
                lacking -= instance.size
        if busy_too or not any(instance.users for instance in leaving):
            for instance in leaving:
                if not instance.is_retired:
                    instance.retire()
