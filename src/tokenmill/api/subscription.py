"""A caller's hold on running requests."""

import weakref
from collections.abc import Sequence
from typing import Any

from tokenmill.api.call import Call
from tokenmill.api.model_slot import ModelSlot
from tokenmill.contracts.request import Deliver, Update
from tokenmill.engine.loop import EngineLoop


class Subscription:
    """Submits requests, and aborts those still running when it is closed or collected."""

    def __init__(self, slot: ModelSlot, calls: Sequence[Call[Any, Any]], deliver: Deliver) -> None:
        self._slot = slot  # Keeps the engine alive.
        self._open: dict[str, EngineLoop] = {}
        self.close = weakref.finalize(self, _abort_all, self._open, deliver)
        try:
            for call in calls:
                self._open[call.request.id] = call.model.loop
                call.model.loop.submit(call.request, deliver)
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def note(self, update: Update) -> None:
        if update.is_last:
            self._open.pop(update.request_id, None)


def _abort_all(running: dict[str, EngineLoop], deliver: Deliver) -> None:
    for request_id, loop in list(running.items()):
        loop.abort(request_id, deliver)
