"""Submits prepared requests, and carries their updates from the engine's thread to the caller."""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from queue import SimpleQueue

from tokenmill.api.model_slot import ModelSlot, PendingRequest
from tokenmill.contracts.request import Deliver, Update, Wake
from tokenmill.engine.loop import EngineLoop, Submission
from tokenmill.frontend.prepared import PreparedRequest


class Subscription:
    """Submits requests, and aborts those still running when it is closed or collected."""

    def __init__(
        self, slot: ModelSlot, requests: Sequence[PreparedRequest], streams: bool, deliver: Deliver
    ) -> None:
        self._slot = slot  # Keeps the engine alive.
        self._open: dict[str, tuple[EngineLoop, Submission]] = {}
        self._finalizer = weakref.finalize(self, _abort_all, self._open)
        self._streams = streams
        self._deliver = deliver
        try:
            for prepared in requests:
                self.add(prepared)
        except BaseException:
            self.close()
            raise

    def add(self, prepared: PreparedRequest) -> None:
        loop, request = prepared.model.loop, prepared.engine_request
        deliver = self._deliver if self._streams else _at_the_end(self._deliver)
        self._open[request.id] = (loop, loop.submit(request, deliver))

    def close(self) -> None:
        self._finalizer()

    def _noted(self, update: Update) -> Update:
        if update.is_last:
            self._open.pop(update.request_id, None)
        return update


def _at_the_end(deliver: Deliver) -> Deliver:
    """A caller that wants only the whole reply need not take a core from each step."""
    held: list[Update] = []

    def hold(updates: list[Update]) -> Wake | None:
        held.extend(updates)
        return deliver(held) if held[-1].is_last else None

    return hold


def _abort_all(running: dict[str, tuple[EngineLoop, Submission]]) -> None:
    while running:
        _, (loop, submission) = running.popitem()
        loop.withdraw(submission)


class Updates(Subscription, Iterator[Update]):
    """For a thread, which blocks until the next update."""

    def __init__(self, slot: ModelSlot, requests: Sequence[PreparedRequest], streams: bool) -> None:
        self._inbox: SimpleQueue[list[Update]] = SimpleQueue()
        self._unread: deque[Update] = deque()
        super().__init__(slot, requests, streams, self._inbox.put)

    @property
    def has_unread(self) -> bool:
        return bool(self._unread) or not self._inbox.empty()

    def __next__(self) -> Update:
        if not self._open:
            raise StopIteration
        if not self._unread:
            self._unread.extend(self._inbox.get())
        return self._noted(self._unread.popleft())


def submit(
    slot: ModelSlot, prepared: PreparedRequest, pending: PendingRequest, streams: bool
) -> Updates:
    """An abort that came while the request was being prepared takes effect now."""
    updates = Updates(slot, [prepared], streams)
    if pending.is_aborted:
        slot.abort(prepared.engine_request.id)
    return updates
