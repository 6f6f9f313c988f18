"""A decoder's room for the pages of one prompt, which a prefill worker will send."""

import time
from collections import Counter, deque
from collections.abc import Iterable

from tokenmill.contracts.errors import TransferError
from tokenmill.engine.tiers.device_pages import DevicePages
from tokenmill.engine.tiers.search import Page, pages_to_resume
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence


class Reservation:
    """Create it beside the engine's thread, since that hashes the prompt. Use it on that thread."""

    def __init__(self, device: DevicePages, tokens: list[int], root: bytes, length: int) -> None:
        """It is for the state after the first `length` tokens."""
        self.sequence = Sequence(tokens, root, wants_logits_from=length, page_keys=[root])
        self.length = length
        self.pages = [
            Page(group, place, *self.sequence.page_content(place, length))
            for group, place in pages_to_resume(device.states, length)
        ]
        self.is_wanted: list[bool] = []
        """For each of `pages`, whether the device lacked it when the reservation began."""
        self.cached_tokens = 0
        """How many of the tokens the device had by then."""
        self.failure: str | None = None
        """Why the rest of the pages will not come."""
        self._awaited: deque[Page] = deque()
        self._device = device
        self._scheduler: Scheduler | None = None

    def begin(self, scheduler: Scheduler, others: Iterable["Reservation"]) -> bool:
        """Reserve the pages that the device has. Returns False if the rest would not fit."""
        numbers = [self._device.find(scheduler, page) for page in self.pages]
        found = list(zip(self.pages, numbers, strict=True))
        absent = [page for page, number in found if number is None]
        present = [(page.group, number) for page, number in found if number is not None]
        awaited = Counter(page.group for page in absent)
        for other in others:
            if other.failure is None:
                awaited.update(page.group for page in other._awaited)
        for index, group in enumerate(scheduler.groups):
            kept = {*group.pool.reserved, *(number for own, number in present if own == index)}
            if not group.pool.has_room(len(kept) + awaited[index], kept):
                return False

        for index, number in present:
            scheduler.groups[index].pool.reserve(number, self)
        self.is_wanted = [number is None for number in numbers]
        self.cached_tokens = scheduler.cached_length(self.sequence)
        self._awaited.extend(absent)
        self._scheduler = scheduler
        return True

    def fill(self, scheduler: Scheduler, arrived: deque[memoryview], seconds: float) -> int:
        """Import arrived pages for about so long, but at least one. Returns their count."""
        if scheduler is not self._scheduler:
            raise TransferError("The decoder has dropped its reservation.")
        deadline, count = time.monotonic() + seconds, 0
        while arrived and (count == 0 or time.monotonic() < deadline):
            page, data = self._awaited.popleft(), arrived.popleft()
            number = self._device.find(scheduler, page)
            if number is None:
                number = self._device.place(scheduler, page, data)
            if number is None:
                raise TransferError("Running requests have filled the decoder's KV cache.")
            scheduler.groups[page.group].pool.reserve(number, self)
            count += 1
        return count

    def end(self) -> None:
        """The pages stay in the prefix cache, as ordinary idle ones."""
        if self._scheduler is not None:
            for group in self._scheduler.groups:
                group.pool.unreserve(self)
        self._scheduler = None
