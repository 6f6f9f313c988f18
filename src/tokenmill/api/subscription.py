"""Submits prepared requests, and carries their updates from the engine's thread to the caller."""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from queue import SimpleQueue

from tokenmill.api.model_slot import ModelSlot, PendingRequest
from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.request import ALTERNATIVE, Deliver, Delta, EngineRequest, Update, Wake
from tokenmill.engine.loop import EngineLoop, Submission
from tokenmill.frontend.prepared import PreparedRequest
from tokenmill.frontend.request_cost import check_logprobs, least_logprobs, too_many_logprobs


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
        deliver = self._deliver
        if not self._streams:
            if isinstance(request, EngineRequest):
                check_logprobs(least_logprobs(request, prepared.model.context_window), "logprobs")
            deliver = _WholeReply(deliver).hold
        self._loop = loop
        self._open[request.id] = (loop, loop.submit(request, deliver))

    def close(self) -> None:
        self._finalizer()

    def _noted(self, update: Update) -> Update:
        if update.is_last and (running := self._open.pop(update.request_id, None)):
            loop, submission = running
            if isinstance(update.error, BadRequestError):  # The engine may not know of it.
                loop.withdraw(submission)
        return update


class _WholeReply:
    """Gathers an unstreamed request's updates into one, so its caller is not woken every step."""

    def __init__(self, deliver: Deliver) -> None:
        self._deliver = deliver
        self._deltas: list[Delta] = []
        self._latest: dict[int, Delta] = {}
        self._logprobs = 0

    def hold(self, updates: list[Update]) -> Wake | None:
        if self._logprobs > limits.MAX_LOGPROBS:
            return None
        for update in updates:
            for delta in update.deltas:
                self._add(delta)
        if self._logprobs > limits.MAX_LOGPROBS:
            error = too_many_logprobs(self._logprobs, "logprobs")
            return self._deliver([Update(updates[0].request_id, error=error)])
        if not updates[-1].is_last:
            return None
        return self._deliver([replace(updates[-1], deltas=self._deltas)])

    def _add(self, delta: Delta) -> None:
        """A run of text or of reasoning becomes one delta, since each takes about 500 bytes."""
        for token in delta.logprobs:
            self._logprobs += 1 + len(token.alternatives) // ALTERNATIVE.size
        latest = self._latest.get(delta.index)
        if latest is None or not _continues(latest, delta):
            self._deltas.append(delta)
            self._latest[delta.index] = delta
            return
        latest.text += delta.text
        latest.reasoning += delta.reasoning
        latest.logprobs += delta.logprobs


def _continues(earlier: Delta, delta: Delta) -> bool:
    if earlier.calls or delta.calls or delta.finish_reason or delta.prompt_logprobs is not None:
        return False
    kinds = bool(delta.text), bool(delta.reasoning)
    return not all(kinds) and kinds == (bool(earlier.text), bool(earlier.reasoning))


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
        self._loop.check_process()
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
