"""Reads one sequence's stored pages on a thread of its own, a few ahead of the step loop."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from queue import Empty, Full, Queue

from tokenmill.engine.tiers import tier
from tokenmill.engine.tiers.ladder import Ladder
from tokenmill.engine.tiers.search import Page, Search

logger = logging.getLogger(__name__)

_PAGES_AHEAD = 16

Arrival = tuple[Page, memoryview | None]
"""Without bytes, it asks for a page that the device has and a tier has lost."""


class Fetch:
    def __init__(self, search: Search, ladder: Ladder, news: threading.Event) -> None:
        self.search = search
        self.is_over = False
        self._news = news
        self._arrived: Queue[Arrival | None] = Queue(_PAGES_AHEAD)
        self._heard = time.monotonic()
        threading.Thread(
            target=self._read, args=[ladder], name="tokenmill-fetch", daemon=True
        ).start()

    def take(self) -> Iterator[Arrival]:
        """The pages that have arrived. It never waits."""
        for _ in range(_PAGES_AHEAD):
            try:
                arrival = self._arrived.get_nowait()
            except Empty:
                break
            self._heard = time.monotonic()
            if arrival is None:
                self.is_over = True
                return
            yield arrival
        if time.monotonic() - self._heard > tier.SILENT_SECONDS:
            logger.warning("The stored KV cache does not answer, so a prompt is computed again.")
            self.is_over = True

    def _read(self, ladder: Ladder) -> None:
        try:
            held, wanted = self.search.on_device(), self.search.pages(ladder.has)
            ladder.touch(held + wanted)
            for page in ladder.lost(held):
                self._hand_over((page, None))
            for page in wanted:
                if self.is_over or (data := ladder.get(page)) is None:
                    break
                self._hand_over((page, data))
        finally:
            self._hand_over(None)

    def _hand_over(self, arrival: Arrival | None) -> None:
        while not self.is_over:
            with contextlib.suppress(Full):
                self._arrived.put(arrival, timeout=0.1)
                self._news.set()
                return
