"""One model in memory, from the start of its load to its unload."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenmill.api.async_engine import AsyncEngine
from tokenmill.api.facts import ModelFacts
from tokenmill.catalog.schema import ModelEntry
from tokenmill.kv_transfer.microserving import Microserving


class Instance:
    """A request holds an instance while it waits for it or runs. A retired one gets no more."""

    def __init__(self, entry: ModelEntry, idle_seconds: float, changed: Callable[[], None]) -> None:
        self.entry = entry
        self.path: Path | None = None
        """Where the entry's name led when the load began."""
        self.engine: AsyncEngine | None = None
        self.microserving: Microserving | None = None
        self.error: Exception | None = None
        self.facts: ModelFacts | None = None
        """Set once the memory budget has admitted the model."""
        self.users = 0
        self.last_used = time.monotonic()
        self.unloads_at: float | None = None
        self.is_retired = False
        self.settled = asyncio.Event()
        """Set once the load has given an engine or an error."""
        self.released = asyncio.Event()
        """Set once the instance is retired, and its last request has ended."""
        self.gone = asyncio.Event()
        self._idle_seconds = idle_seconds
        self._changed = changed
        self._idle_timer: asyncio.TimerHandle | None = None

    @property
    def size(self) -> int:
        """The bytes of the budget that it holds."""
        return 0 if self.facts is None else self.facts.memory_bytes

    @contextmanager
    def held(self, idle_seconds: float | None = None) -> Iterator[None]:
        """Keep the model loaded meanwhile. `idle_seconds` replaces the entry's until the unload."""
        if idle_seconds is not None:
            self._idle_seconds = idle_seconds
        self.users += 1
        self._stop_timer()
        try:
            yield
        finally:
            self.users -= 1
            self.last_used = time.monotonic()
            self.release_if_idle()

    async def ready_engine(self) -> AsyncEngine:
        await self.settled.wait()
        if self.error is not None:
            raise self.error.with_traceback(None)
        assert self.engine is not None
        return self.engine

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.settled.set()
        self.retire()

    def retire(self) -> None:
        self.is_retired = True
        self.release_if_idle()

    def release_if_idle(self) -> None:
        """If no request holds the instance, release it now or after its idle time."""
        if self.users:
            return
        self._stop_timer()
        seconds = self._idle_seconds
        self.is_retired |= seconds == 0 and self.settled.is_set()
        if self.is_retired:
            self.released.set()
        elif seconds < math.inf and self.settled.is_set():
            self.unloads_at = time.time() + seconds
            self._idle_timer = asyncio.get_running_loop().call_later(seconds, self.retire)
        self._changed()

    def _stop_timer(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        self._idle_timer = self.unloads_at = None
