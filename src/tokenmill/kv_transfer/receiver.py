"""The decoder's side of one transfer."""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from tokenmill.contracts.errors import TransferError
from tokenmill.contracts.request import EngineRequest, RemotePrefill
from tokenmill.engine.core import EngineCore
from tokenmill.engine.tiers.peers import Reservation
from tokenmill.frontend.model import LoadedModel
from tokenmill.kv_transfer.connection import Connection
from tokenmill.kv_transfer.protocol import identity_of, prompt_up_to, send_prompt, transfers_of

Result = TypeVar("Result")

# Between two steps, pages are imported for this share of a step's time, so no stream stalls.
_SHARE_OF_A_STEP = 0.2
_LONGEST_IMPORT_SECONDS = 0.02


class Receiver:
    """Reserves and imports one prompt's KV pages.

    Create it in a thread, since that hashes the prompt, and then use it on the event loop.
    """

    def __init__(
        self, model: LoadedModel, request: EngineRequest, number: int, length: int
    ) -> None:
        """The transfer is for the first `length` tokens of the request's prompt `number`."""
        self.id = f"transfer-{uuid.uuid4().hex}"
        self.model = model
        self.length = length
        self.is_over = asyncio.Event()
        """Set once every page is in the KV cache, or the transfer has failed."""
        self.task: asyncio.Task[None] | None = None
        """The task of the prefill worker's connection, once there is one."""
        self._request = request
        self._prompt = prompt_up_to(request.prompts[number], length)
        self._peers = transfers_of(model).peers
        root = model.loop.core.cache_root(request)
        self._reservation = Reservation(self._peers.device, [*self._prompt.tokens], root, length)
        self._started = time.monotonic()
        self._cached_remotely = 0
        self._arrived: deque[memoryview] = deque()

    @property
    def cached_tokens(self) -> int:
        """The prompt's tokens that the decoder had cached when it reserved the pages."""
        return self._reservation.cached_tokens

    @property
    def failure(self) -> str | None:
        return self._reservation.failure

    @property
    def has_succeeded(self) -> bool:
        return self.is_over.is_set() and self.failure is None

    async def lacking_tokens(self) -> int:
        sequence = self._reservation.sequence
        return self.length - await self._call(lambda core: core.scheduler.cached_length(sequence))

    async def reserve(self) -> bool:
        """Reserve the missing pages. Returns False if the KV cache has no room now."""
        peers, reservation = self._peers, self._reservation
        has_room = await self._call(
            lambda core: peers.reserve(core.scheduler, self.id, reservation)
        )
        if has_room and not any(reservation.is_wanted):
            self.is_over.set()
        return has_room

    async def receive(self, connection: Connection, import_lock: asyncio.Lock) -> None:
        """`import_lock` lets only one of the engine's transfers import between two steps."""
        reservation, device = self._reservation, self._peers.device
        pairs = zip(reservation.pages, reservation.is_wanted, strict=True)
        pages = [(page.group, page.place) for page, is_wanted in pairs if is_wanted]
        await self._order(connection, pages)
        importing = asyncio.create_task(self._import(import_lock))
        try:
            for group, _ in pages:
                data = await connection.receive_bytes()
                if len(data) != device.page_bytes[group]:
                    raise TransferError("The prefill worker sent a page of the wrong size.")
                if importing.done() or len(self._arrived) >= device.pages_a_buffer:
                    await importing
                    importing = asyncio.create_task(self._import(import_lock))
                self._arrived.append(data)
            self._cached_remotely = (await connection.receive())["cached_tokens"]
            await importing
        finally:
            importing.cancel()
            await asyncio.gather(importing, return_exceptions=True)
        self.is_over.set()
        await connection.send("imported")

    def fail(self, cause: str) -> None:
        """End the transfer with an error, if it still runs. Pages that have come stay reserved."""
        if self.is_over.is_set():
            return
        self._reservation.failure = cause
        self.is_over.set()
        if self.task is not None and self.task is not asyncio.current_task():
            self.task.cancel()

    def release(self) -> None:
        """Free the reservation of a transfer whose result goes to no request."""
        self.fail("The request has ended.")
        self.model.loop.end_transfer(self.id)

    def result(self) -> RemotePrefill:
        """The engine ends the reservation as it admits the request that has this."""
        cached = max(self.cached_tokens, self._cached_remotely)
        return RemotePrefill(self.id, self._reservation.sequence.page_keys, cached, self._started)

    async def _order(self, connection: Connection, pages: list[tuple[int, int]]) -> None:
        adapter, digests = self._request.adapter, self.model.loop.core.adapter_digests
        order = {
            "identity": identity_of(self.model),
            "adapter": None if adapter is None else digests[adapter],
            "cache_salt": self._request.cache_salt,
            "priority": self._request.priority,
            "source_length": self._prompt.source_length,
            "pages": pages,
        }
        await connection.send(order)
        await connection.receive()  # A refusal comes here, where no unread prompt can lose it.
        await send_prompt(connection, self._prompt)

    async def _import(self, lock: asyncio.Lock) -> None:
        while self._arrived:
            async with lock:
                await self._call(self._fill)

    def _fill(self, core: EngineCore) -> None:
        seconds = _LONGEST_IMPORT_SECONDS
        if core.has_work:
            seconds = min(seconds, _SHARE_OF_A_STEP * self.model.loop.last_step_seconds)
        count = self._reservation.fill(core.scheduler, self._arrived, seconds)
        self._peers.counters.received_pages += count

    async def _call(self, action: Callable[[EngineCore], Result]) -> Result:
        return await asyncio.wrap_future(self.model.loop.call(action))
