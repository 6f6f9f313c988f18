"""Subscriptions for tasks on an event loop. A program that only blocks need not import asyncio."""

import asyncio
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from tokenmill.api.model_slot import ModelSlot, PendingRequest, Prefiller
from tokenmill.api.subscription import Subscription
from tokenmill.contracts.request import Update, Wake
from tokenmill.frontend.events import Event
from tokenmill.frontend.prepared import PreparedRequest, all_events, prepare, start_of
from tokenmill.frontend.request import PoolingRequest, Request
from tokenmill.system.offload import offload


class _Dispatcher:
    """Hands a step's updates to all callers on one event loop, and wakes that loop only once."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._batches: deque[tuple[asyncio.Queue[Update], list[Update]]] = deque()

    def accept(self, inbox: asyncio.Queue[Update], updates: list[Update]) -> Wake:
        self._batches.append((inbox, updates))
        return self._wake

    def _wake(self) -> None:
        self._loop.call_soon_threadsafe(self._dispatch)

    def _dispatch(self) -> None:
        while self._batches:
            inbox, updates = self._batches.popleft()
            for update in updates:
                inbox.put_nowait(update)


_dispatchers = weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Dispatcher]()


class AsyncUpdates(Subscription, AsyncIterator[Update]):
    """For a task on the running event loop."""

    def __init__(self, slot: ModelSlot, requests: Sequence[PreparedRequest], streams: bool) -> None:
        loop = asyncio.get_running_loop()
        dispatcher = _dispatchers.setdefault(loop, _Dispatcher(loop))
        self._inbox: asyncio.Queue[Update] = asyncio.Queue()
        super().__init__(slot, requests, streams, partial(dispatcher.accept, self._inbox))

    @property
    def has_unread(self) -> bool:
        return not self._inbox.empty()

    async def __anext__(self) -> Update:
        if not self._open:
            raise StopAsyncIteration
        self._loop.check_process()
        return self._noted(await self._inbox.get())


async def submit_async(
    slot: ModelSlot,
    prepared: PreparedRequest,
    pending: PendingRequest,
    streams: bool,
    prefiller: Prefiller | None = None,
) -> AsyncUpdates:
    """As `submit`, once a prefill worker, if there is one, has computed the prompt."""
    async with (prefiller or slot.prefiller)(prepared, pending):
        updates = AsyncUpdates(slot, [prepared], streams)
    if pending.is_aborted:
        slot.abort(prepared.engine_request.id)
    return updates


async def run_request(
    slot: ModelSlot,
    request: Request | PoolingRequest,
    streams: bool,
    prefiller: Prefiller | None = None,
    size: int = 0,
    arrived: float | None = None,
) -> AsyncGenerator[list[Event]]:
    """Yields [Start], and then the events in groups, or all in one unless it `streams`.

    `size` is that of the request, in bytes, and `arrived` the monotonic time when a server got it.
    """
    with slot.pending(request.id) as pending:
        prepared = await offload(size, prepare, slot.get(), request)
        if arrived is not None:
            waited = time.monotonic() - arrived
            prepared.engine_request = replace(prepared.engine_request, waited=waited)
        updates = await submit_async(slot, prepared, pending, streams, prefiller)
    with closing(updates):
        yield [start_of(prepared)]
        if not streams:
            yield await asyncio.to_thread(all_events, prepared, [one async for one in updates])
            return
        async for update in updates:
            if any(delta.prompt_logprobs for delta in update.deltas):
                groups = await asyncio.to_thread(prepared.events, update)
            else:
                groups = prepared.events(update)
            for events in groups:
                yield events
