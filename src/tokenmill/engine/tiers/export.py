"""A prefill worker's copies of one sequence's pages, on their way to a decoder.

The sequence computes up to its last token and waits there, holding its pages, until it is aborted.
So a slow decoder delays the copying, and only a bounded number of copies exist at a time.
"""

from collections import deque
from collections.abc import Callable, Iterable

from tokenmill.contracts.batch import PAGE_TOKENS
from tokenmill.engine.tiers.device_pages import DevicePages
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence


class Export:
    def __init__(
        self,
        device: DevicePages,
        wanted: Iterable[tuple[int, int]],
        length: int,
        on_copies: Callable[[], None],
    ) -> None:
        """`wanted` has the group and place of pages of the first `length` tokens, in order."""
        self.copies: deque[memoryview] = deque()
        """The engine's thread appends, and the sender takes from the left."""
        self.cached_tokens = 0
        self.copied_pages = 0
        self._device = device
        self._wanted = deque(wanted)
        self._length = length
        self._on_copies = on_copies
        self._most_copies = device.pages_a_buffer

    def advance(self, scheduler: Scheduler, sequence: Sequence) -> None:
        """Copy the wanted pages that the running sequence has computed. Call it before a plan."""
        self.cached_tokens = sequence.cached_tokens or 0
        self._device.finish_copies(scheduler)
        for _ in range(min(len(self._wanted), self._most_copies - len(self.copies))):
            group, place = self._wanted[0]
            end = min(self._length, (place + 1) * PAGE_TOKENS)
            if sequence.computed < end:
                break
            self.copies.append(self._device.read_last(sequence, group, end))
            self._wanted.popleft()
            self.copied_pages += 1
        if self.copies:
            self._on_copies()
