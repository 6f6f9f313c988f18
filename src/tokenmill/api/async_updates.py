"""Carries updates from the engine's thread to an event loop, waking that loop once a step."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from tokenmill.api.call import Call
from tokenmill.api.model_slot import ModelSlot
from tokenmill.api.subscription import Subscription
from tokenmill.contracts.request import Update, Wake


class _Courier:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._parcels: deque[tuple[asyncio.Queue[Update], list[Update]]] = deque()

    def accept(self, inbox: asyncio.Queue[Update], updates: list[Update]) -> Wake:
        self._parcels.append((inbox, updates))
        return self._wake

    def _wake(self) -> None:
        self._loop.call_soon_threadsafe(self._hand_out)

    def _hand_out(self) -> None:
        while self._parcels:
            inbox, updates = self._parcels.popleft()
            for update in updates:
                inbox.put_nowait(update)


_couriers: WeakValueDictionary[asyncio.AbstractEventLoop, _Courier] = WeakValueDictionary()


class AsyncUpdates(AsyncIterator[Update]):
    def __init__(self, slot: ModelSlot, calls: Sequence[Call[Any, Any]]) -> None:
        loop = asyncio.get_running_loop()
        courier = _couriers.setdefault(loop, _Courier(loop))
        self._inbox: asyncio.Queue[Update] = asyncio.Queue()
        self.subscription = Subscription(slot, calls, partial(courier.accept, self._inbox))

    async def __anext__(self) -> Update:
        if not self.subscription.is_open:
            raise StopAsyncIteration
        update = await self._inbox.get()
        self.subscription.note(update)
        return update
