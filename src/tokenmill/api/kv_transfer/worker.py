"""Makes an engine a prefill worker, a decoder, or both."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.api.async_engine import AsyncEngine
from tokenmill.api.call import Call
from tokenmill.api.kv_transfer.identity import transfers_of
from tokenmill.api.kv_transfer.listener import Listener
from tokenmill.api.kv_transfer.prompts import prompt_digest
from tokenmill.api.kv_transfer.reception import Reception
from tokenmill.api.kv_transfer.sending import send_pages
from tokenmill.api.kv_transfer.tickets import TransferTicket
from tokenmill.api.loading import LoadedModel
from tokenmill.api.model_slot import Arrival, prefill_here
from tokenmill.contracts.errors import ConfigError, TransferError
from tokenmill.contracts.request import Request

SECONDS_FOR_ROOM = 60.0
SECONDS_TO_CONNECT = 30.0
# After a transfer, the call to the prefill worker may take this long to return by itself.
_SECONDS_TO_RETURN = 5.0
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class PrefillOrder:
    ticket: str
    """For the prefill worker's `send`. It holds neither the prompt nor the secret."""
    begin: int
    end: int
    """The decoder lacks the tokens from `begin` up to here."""


RequestPrefill = Callable[[PrefillOrder], Awaitable[None]]


@dataclass(frozen=True)
class _Offloading:
    request_prefill: RequestPrefill
    min_tokens: int
    decoder_share: float


class KvTransfer:
    """The engine must be loaded with `kv_transfer`. Every method runs on one event loop."""

    def __init__(self, engine: AsyncEngine, secret: str) -> None:
        self.slot = engine._slot
        transfers_of(self.slot.get())
        self._secret = secret
        self._listener: Listener | None = None
        self._own_listener: Listener | None = None
        self._reserving_turn = asyncio.Lock()
        self._requests: set[asyncio.Task[None]] = set()

    async def listen(self, host: str, port: int = 0) -> None:
        """Take pages at this address, which goes into the tickets."""
        self._listener = self._own_listener = Listener(host, port, self._secret)

    def share(self, listener: Listener) -> None:
        """Take pages at a port that outlives this engine. The caller closes it."""
        self._listener = listener

    def offload(
        self, request_prefill: RequestPrefill, min_tokens: int, decoder_share: float = 0.0
    ) -> None:
        """From now on, order each prompt of which the prefix cache lacks `min_tokens` or more.

        `request_prefill` has a prefill worker `send` the order, and raises if that fails.
        The decoder keeps the last `decoder_share` of a prompt, and at least its last token.
        """
        if self._listener is None:
            raise ConfigError("A decoder must listen before it offloads prompts.")
        offloading = _Offloading(request_prefill, min_tokens, decoder_share)
        self.slot.prefiller = lambda call, arrival: self._prefill(offloading, call, arrival)

    async def send(self, ticket: str, secret: str | None = None) -> None:
        """Compute a ticket's prompt for its decoder. `secret` is the decoder's, if that differs."""
        secret = secret or self._secret
        await send_pages(self.slot.get(), TransferTicket.verified(ticket, secret), secret)

    async def close(self) -> None:
        self.slot.prefiller = prefill_here
        for task in self._requests:
            task.cancel()
        if self._own_listener is not None:
            await self._own_listener.close()

    def verified(self, ticket: str) -> TransferTicket:
        return TransferTicket.verified(ticket, self._secret)

    async def reserve(self, reception: Reception, arrival: Arrival, seconds: float) -> None:
        """Wait so long for room. Prompts take turns, so that short ones starve no long one."""
        deadline = time.monotonic() + seconds
        turn = asyncio.ensure_future(self._reserving_turn.acquire())
        try:
            while not arrival.is_aborted:
                if seconds > 0:
                    await asyncio.wait([turn], timeout=_POLL_SECONDS)
                if (turn.done() or seconds == 0) and await reception.reserve():
                    return
                if time.monotonic() >= deadline:
                    raise TransferError("The decoder's KV cache has no room for the pages.")
                if turn.done():
                    await asyncio.sleep(_POLL_SECONDS)
            raise TransferError("The request was aborted.")
        finally:
            if not turn.cancel():
                self._reserving_turn.release()

    def order(self, reception: Reception, request: Request, number: int) -> PrefillOrder:
        """From now on, the reception takes a connection."""
        listener = self._listener
        assert listener is not None
        listener.expected[reception.id] = reception
        begin, end = reception.cached_tokens, reception.length
        digest = prompt_digest(request, number)
        ticket = TransferTicket(listener.host, listener.port, reception.id, begin, end, digest)
        return PrefillOrder(ticket.signed(self._secret), begin, end)

    @contextlib.asynccontextmanager
    async def _prefill(
        self, offloading: _Offloading, call: Call[Any, Any], arrival: Arrival
    ) -> AsyncIterator[None]:
        with handing_over() as receptions:
            if isinstance(request := call.request, Request) and not scores_prompt(request):
                await self._receive_all(offloading, call.model, request, arrival, receptions)
                attach(call, receptions)
            yield

    async def _receive_all(
        self,
        offloading: _Offloading,
        model: LoadedModel,
        request: Request,
        arrival: Arrival,
        receptions: dict[int, Reception],
    ) -> None:
        failure = None
        for number, prompt in enumerate(request.prompts):
            count = len(prompt.tokens)
            length = min(count - 1, int(count * (1 - offloading.decoder_share)))
            if length < offloading.min_tokens or arrival.is_aborted:
                continue
            reception = await asyncio.to_thread(Reception, model, request, number, length)
            if await reception.lacking_tokens() < offloading.min_tokens:
                continue
            if failure is not None:  # Each further prompt would wait for the same failure.
                count_failure(model, failure)
                continue
            # The request's earlier prompts keep their room until it runs, so a wait is in vain.
            seconds = 0 if receptions else SECONDS_FOR_ROOM
            receptions[number] = reception
            try:
                await self.reserve(reception, arrival, seconds)
            except TransferError as error:
                del receptions[number]
                if not arrival.is_aborted:
                    count_failure(model, str(error))
                continue
            if not reception.is_over.is_set():
                order = self.order(reception, request, number)
                await self._receive(offloading.request_prefill, order, reception, arrival)
            failure = reception.failure

    async def _receive(
        self,
        request_prefill: RequestPrefill,
        order: PrefillOrder,
        reception: Reception,
        arrival: Arrival,
    ) -> None:
        async def request() -> None:
            try:
                await request_prefill(order)
            except Exception as error:
                reception.fail(str(error) or repr(error))
            reception.fail("The prefill worker has answered without sending the pages.")

        task = asyncio.create_task(request())
        self._requests.add(task)
        task.add_done_callback(self._requests.discard)
        try:
            await wait_for_pages(reception, arrival)
        finally:
            seconds = _SECONDS_TO_RETURN if reception.has_succeeded else 0
            asyncio.get_running_loop().call_later(seconds, task.cancel)


def scores_prompt(request: Request) -> bool:
    """Log probabilities of the prompt need its logits, which no cached page holds."""
    return request.sampling.prompt_top_logprobs is not None


def count_failure(model: LoadedModel, cause: str) -> None:
    """For a prompt without a reservation. The engine counts the others as it admits them."""
    peers = transfers_of(model).peers
    model.loop.call(lambda _: peers.count_failure(cause))


@contextlib.contextmanager
def handing_over() -> Iterator[dict[int, Reception]]:
    """Receptions by their prompt's number. They are released unless their request is submitted."""
    receptions: dict[int, Reception] = {}
    try:
        yield receptions
    except BaseException:
        for reception in receptions.values():
            reception.release()
        raise


def attach(call: Call[Any, Any], receptions: dict[int, Reception]) -> None:
    assert isinstance(call.request, Request)
    prefills = {number: reception.result() for number, reception in receptions.items()}
    call.request = replace(call.request, prefills=prefills)


async def wait_for_pages(reception: Reception, arrival: Arrival) -> None:
    """Returns when the transfer is over. A connection has its own limit on silence."""
    deadline = time.monotonic() + SECONDS_TO_CONNECT
    ending = asyncio.ensure_future(reception.is_over.wait())
    try:
        while not reception.is_over.is_set():
            reception.model.loop.check()
            if arrival.is_aborted:
                reception.release()
            elif reception.receiver is None and time.monotonic() >= deadline:
                reception.fail("No prefill worker has connected in time.")
            await asyncio.wait([ending], timeout=_POLL_SECONDS)
    finally:
        ending.cancel()
