"""A store with its own writing thread. Whatever fails there is a miss and a log line."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from tokenmill.engine.tiers.store import Entry, Store, unseal

logger = logging.getLogger(__name__)

SILENT_SECONDS = 5
_MOST_WAITING_BYTES = 1 << 30
_SECONDS_BETWEEN_WARNINGS = 60
_STUCK_SECONDS = 10

Result = TypeVar("Result")


class Tier:
    def __init__(self, store: Store) -> None:
        self.capacity = store.capacity
        self._store = store
        self._read_starts: list[float] = []
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._finished_jobs = 0
        self._lock = threading.Lock()
        self._unwritten: dict[str, memoryview] = {}
        self._unwritten_bytes = 0
        self._warned: dict[str, float] = {}
        self._writer = threading.Thread(target=self._write, name="tokenmill-tier", daemon=True)
        self._writer.start()

    def has(self, keys: Sequence[str], when_in_doubt: bool = False) -> list[bool]:
        waiting = [key in self._unwritten for key in keys]
        stored = self._read(partial(self._store.has, keys)) or [when_in_doubt] * len(keys)
        return [any(pair) for pair in zip(waiting, stored, strict=True)]

    def get(self, key: str) -> memoryview | None:
        if (page := self._unwritten.get(key)) is not None:
            return page
        if (entry := self._read(partial(self._store.get, key))) is None:
            return None
        if (page := unseal(key, entry)) is None:
            self._warn("read", "an entry is damaged")
            self._attempt("written", partial(self._store.discard, key))
        return page

    def put(self, entry: Entry) -> None:
        key, page = entry.key, entry.page
        with self._lock:
            if key in self._unwritten:
                return
            if self._unwritten_bytes > _MOST_WAITING_BYTES:
                self._warn("written", "it is slower than the model")
                return
            self._unwritten[key] = page
            self._unwritten_bytes += len(page)
        self._jobs.put(partial(self._put, entry))

    def touch(self, keys: Sequence[str]) -> None:
        self._jobs.put(partial(self._store.touch, keys))

    def close(self) -> None:
        """Wait until all is written, for as long as the writing goes on."""
        self._jobs.put(None)
        while self._writer.is_alive():
            finished = self._finished_jobs
            self._writer.join(_STUCK_SECONDS)
            if self._writer.is_alive() and self._finished_jobs == finished:
                self._warn("written", "it hangs")
                return

    def _write(self) -> None:
        while (job := self._jobs.get()) is not None:
            self._attempt("written", job)
            self._finished_jobs += 1

    def _put(self, entry: Entry) -> None:
        try:
            # Overwrite any existing entry: had it been usable, the page would not be computed.
            self._store.put(entry.key, entry.sealed())
        finally:
            with self._lock:
                del self._unwritten[entry.key]
                self._unwritten_bytes -= len(entry.page)

    def _read(self, action: Callable[[], Result]) -> Result | None:
        """While one read hangs, no other is begun."""
        now = time.monotonic()
        if now - min(self._read_starts.copy(), default=now) > SILENT_SECONDS:
            self._warn("read", "it hangs")
            return None
        self._read_starts.append(now)
        try:
            return self._attempt("read", action)
        finally:
            self._read_starts.remove(now)

    def _attempt(self, verb: str, action: Callable[[], Result]) -> Result | None:
        try:
            return action()
        except Exception as error:
            self._warn(verb, str(error) or repr(error))
            return None

    def _warn(self, verb: str, reason: str) -> None:
        now = time.monotonic()
        if now - self._warned.get(verb, -math.inf) > _SECONDS_BETWEEN_WARNINGS:
            self._warned[verb] = now
            logger.warning(
                "The KV cache in %s cannot be %s (%s), so some tokens will be computed again.",
                self._store.name,
                verb,
                reason,
            )
