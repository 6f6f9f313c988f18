"""Reads one sequence's stored pages on a thread of its own, a few ahead of the step loop."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from itertools import count
from queue import Empty, Full, Queue

from tokenmill.engine.tiers import tier
from tokenmill.engine.tiers.hierarchy import CacheHierarchy
from tokenmill.engine.tiers.search import Page, Search

logger = logging.getLogger(__name__)

_PAGES_AHEAD = 16
# A tier that takes more than this share of the time for one page is not waited for.
_LONGEST_GAP = 0.1

Arrival = tuple[Page, memoryview | None]
"""A page and its bytes. None asks the engine to store the page again, since a tier lost it."""


class Fetch:
    def __init__(
        self, search: Search, hierarchy: CacheHierarchy, page_arrived: threading.Event
    ) -> None:
        self.search = search
        self.is_over = False
        self._page_arrived = page_arrived
        self._arrived: Queue[Arrival | None] = Queue(_PAGES_AHEAD)
        self._last_arrival = time.monotonic()
        threading.Thread(
            target=self._read, args=[hierarchy], name="tokenmill-fetch", daemon=True
        ).start()

    def take(self, seconds: float) -> Iterator[Arrival]:
        """The pages that have arrived, and those that keep coming for about so long."""
        deadline = time.monotonic() + seconds
        for taken in count():
            left = deadline - time.monotonic()
            if left <= 0 and taken >= _PAGES_AHEAD:
                break
            try:
                arrival = self._arrived.get(timeout=max(0, min(left, _LONGEST_GAP * seconds)))
            except Empty:
                break
            self._last_arrival = time.monotonic()
            if arrival is None:
                self.is_over = True
                return
            yield arrival
        if time.monotonic() - self._last_arrival > tier.SILENT_SECONDS:
            logger.warning("The stored KV cache does not answer, so a prompt is computed again.")
            self.is_over = True

    def _read(self, hierarchy: CacheHierarchy) -> None:
        try:
            held, wanted = self.search.on_device(), self.search.pages(hierarchy.has)
            hierarchy.touch(held + wanted)
            for page in hierarchy.lost(held):
                self._deliver((page, None))
            for page in wanted:
                if self.is_over or (data := hierarchy.get(page)) is None:
                    break
                self._deliver((page, data))
        finally:
            self._deliver(None)

    def _deliver(self, arrival: Arrival | None) -> None:
        while not self.is_over:
            with contextlib.suppress(Full):
                self._arrived.put(arrival, timeout=0.1)
                self._page_arrived.set()
                return
