"""A caller's hold on running requests."""

import weakref
from collections.abc import Sequence
from typing import Any

from tokenmill.api.call import Call
from tokenmill.api.model_slot import ModelSlot
from tokenmill.contracts.request import Deliver, Update, Wake
from tokenmill.engine.loop import EngineLoop, Ticket


class Subscription:
    """Submits requests, and aborts those still running when it is closed or collected."""

    def __init__(self, slot: ModelSlot, calls: Sequence[Call[Any, Any]], deliver: Deliver) -> None:
        self._slot = slot  # Keeps the engine alive.
        self._open: dict[str, tuple[EngineLoop, Ticket]] = {}
        self.close = weakref.finalize(self, _abort_all, self._open)
        try:
            for call in calls:
                receiver = deliver if call.streams else _at_the_end(deliver)
                loop = call.model.loop
                self._open[call.request.id] = (loop, loop.submit(call.request, receiver))
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def note(self, update: Update) -> None:
        if update.is_last:
            self._open.pop(update.request_id, None)


def _at_the_end(deliver: Deliver) -> Deliver:
    """A caller that wants only the whole reply need not take a core from each step."""
    held: list[Update] = []

    def hold(updates: list[Update]) -> Wake | None:
        held.extend(updates)
        return deliver(held) if held[-1].is_last else None

    return hold


def _abort_all(running: dict[str, tuple[EngineLoop, Ticket]]) -> None:
    while running:
        _, (loop, ticket) = running.popitem()
        loop.withdraw(ticket)
