"""Notices a loop that has work but stops advancing."""

import threading
from collections.abc import Callable

# Time is counted in ticks, so a process that was suspended loses one tick and not its engine.
_TICKS = 10


class Watchdog:
    def __init__(self, seconds: float, on_stall: Callable[[], None]) -> None:
        self._tick_seconds = seconds / _TICKS
        self._on_stall = on_stall
        self._progress = 0
        self._busy = threading.Event()
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="tokenmill-watchdog", daemon=True).start()

    def advance(self) -> None:
        self._progress += 1
        if not self._busy.is_set():
            self._busy.set()

    def idle(self) -> None:
        self._busy.clear()

    def stop(self) -> None:
        self._stopped.set()
        self._busy.set()

    def _watch(self) -> None:
        still_ticks = 0
        while still_ticks < _TICKS:
            self._busy.wait()
            seen = self._progress
            if self._stopped.wait(self._tick_seconds):
                return
            is_stuck = self._busy.is_set() and self._progress == seen
            still_ticks = still_ticks + 1 if is_stuck else 0
        self._on_stall()
