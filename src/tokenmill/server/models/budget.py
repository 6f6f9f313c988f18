"""The memory that the models of one process share."""

import asyncio
import contextlib
import time
from collections.abc import Collection
from itertools import takewhile

from tokenmill.api.preparation import Allowance
from tokenmill.backends import host
from tokenmill.contracts.errors import ConfigError
from tokenmill.contracts.progress import readable_size
from tokenmill.server.errors import RETRY_SOON, ApiError
from tokenmill.server.models.instance import Instance
from tokenmill.server.process_memory import resident_bytes

_DEFAULT_SHARE = 0.85
# For the one model that is being read and packed.
_WORKING_ROOM = 100_000_000
_MOST_FAIR_SHARES = 4
# After this long a busy model gets no new requests, or steady traffic would keep it for ever.
_PATIENCE_SECONDS = 2.0
_LONGEST_WAIT_SECONDS = 600.0


class Budget:
    def __init__(self, total: int | None) -> None:
        own, available = resident_bytes(), host.available_memory()
        self.total = total or own + int(_DEFAULT_SHARE * available)
        self._for_models = self.total - own - _WORKING_ROOM
        self._changed = asyncio.Event()
        self._waiting: dict[Instance, int] = {}
        if self._for_models <= 0:
            raise ConfigError(
                f"The memory budget is {readable_size(self.total)}, and the server needs "
                f"{readable_size(own + _WORKING_ROOM)} without a model."
            )
        if self.total > own + available:
            raise ConfigError(
                f"The memory budget is {readable_size(self.total)}, and only "
                f"{readable_size(own + available)} are available."
            )

    def allowance(self, models: int) -> Allowance:
        shares = min(max(1, models), _MOST_FAIR_SHARES)
        return Allowance(self._for_models, self._for_models // shares)

    def notice_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def has_room(self, size: int, instances: Collection[Instance]) -> bool:
        """Also that it takes none of the room that is being made for those who wait."""
        return self._has_room(size, instances, sum(self._waiting.values()))

    async def make_room(self, asker: Instance, size: int, instances: Collection[Instance]) -> bool:
        """Retire the least recently used, and wait until they are gone.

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
                    self._retire_for(size, instances, waited >= _PATIENCE_SECONDS)
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _PATIENCE_SECONDS)
            return False
        finally:
            del self._waiting[asker]
            self.notice_change()

    def _has_room(self, size: int, instances: Collection[Instance], promised: int) -> bool:
        held = sum(instance.size for instance in instances)
        staying = sum(instance.size for instance in instances if not instance.is_retired)
        return max(held, staying + promised) + size <= self._for_models

    def _retire_for(self, size: int, instances: Collection[Instance], busy_too: bool) -> None:
        """Idle ones go only if that is enough, so that none is unloaded in vain."""
        holders = sorted(
            (instance for instance in instances if instance.size),
            key=lambda one: (one.users > 0, not one.is_retired, one.last_used),
        )
        lacking = sum(instance.size for instance in holders) + size - self._for_models
        leaving = []
        for instance in holders:
            if lacking > 0:
                leaving.append(instance)
                lacking -= instance.size
        if busy_too or not any(instance.users for instance in leaving):
            for instance in leaving:
                if not instance.is_retired:
                    instance.retire()
