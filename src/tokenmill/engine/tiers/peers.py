"""The engine's side of disaggregated prefill: the pages that it sends, and those that it awaits."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from tokenmill.contracts.errors import TransferError
from tokenmill.engine.tiers.device_pages import DevicePages
from tokenmill.engine.tiers.search import Page, pages_to_resume
from tokenmill.ir.state import PAGE_TOKENS
from tokenmill.scheduler.prefix_index import root_key
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence

logger = logging.getLogger(__name__)


class Export:
    """A prefill worker's copies of one sequence's pages, on their way to a decoder.

    The sequence computes up to its last token and holds its pages there until it is aborted. So a
    slow decoder only delays the copying, and a bounded number of copies exist at a time.
    """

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


class Reservation:
    """A decoder's room for the pages of one prompt, which a prefill worker will send.

    Creating it hashes the prompt, so do that beside the engine's thread. Use it on that thread.
    """

    def __init__(self, device: DevicePages, tokens: list[int], root: bytes, length: int) -> None:
        """The reservation is for the state after the first `length` tokens."""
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


@dataclass
class PeerCounters:
    remote_prefills: int = 0
    failures: int = 0
    received_pages: int = 0
    sent_pages: int = 0


class PeerTransfers:
    """The open transfers, by their sequence's `transfer_id`. Only the engine's thread may call."""

    def __init__(self, device: DevicePages, identity: Mapping[str, str]) -> None:
        self.device = device
        self.identity = {name: root_key(value).hex() for name, value in identity.items()}
        """Digests of all that decides a page's bytes, by the names that errors use."""
        self.counters = PeerCounters()
        self.reservations: dict[str, Reservation] = {}
        self.exports: dict[str, Export] = {}

    def reserve(self, scheduler: Scheduler, transfer_id: str, reservation: Reservation) -> bool:
        """Open a reservation, or return False if the KV cache has no room for it yet."""
        has_room = reservation.begin(scheduler, self.reservations.values())
        if has_room:
            self.reservations[transfer_id] = reservation
        return has_room

    def end(self, transfer_id: str) -> None:
        """Close a transfer. An id that is unknown, or has ended already, is ignored."""
        if (export := self.exports.pop(transfer_id, None)) is not None:
            self.counters.sent_pages += export.copied_pages
        if (reservation := self.reservations.pop(transfer_id, None)) is not None:
            reservation.end()

    def admit(self, sequence: Sequence, cached: int) -> None:
        """End the reservation of a sequence that is about to take its pages, if it has one."""
        transfer_id = sequence.transfer_id
        if transfer_id is None or (reservation := self.reservations.get(transfer_id)) is None:
            return
        self.end(transfer_id)
        if reservation.failure is not None:
            self.count_failure(reservation.failure)
        elif cached < reservation.length:
            self.count_failure("Running requests took the room of the received pages.")
        elif any(reservation.is_wanted):
            self.counters.remote_prefills += 1

    def count_failure(self, cause: str) -> None:
        logger.warning("The decoder computes a prompt itself, since its transfer failed. %s", cause)
        self.counters.failures += 1

    def export(self, scheduler: Scheduler) -> None:
        for sequence in scheduler.running if self.exports else ():
            if sequence.transfer_id in self.exports:
                self.exports[sequence.transfer_id].advance(scheduler, sequence)
