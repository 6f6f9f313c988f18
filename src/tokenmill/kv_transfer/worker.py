"""Makes an engine a prefill worker, a decoder, or both."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, replace

from tokenmill.api.async_engine import AsyncEngine
from tokenmill.api.model_slot import PendingRequest, prefill_here
from tokenmill.contracts.errors import ConfigError, TransferError
from tokenmill.contracts.request import EngineRequest
from tokenmill.frontend.model import LoadedModel
from tokenmill.frontend.prepared import PreparedRequest
from tokenmill.kv_transfer.listener import Listener
from tokenmill.kv_transfer.protocol import TransferTicket, prompt_digest, transfers_of
from tokenmill.kv_transfer.receiver import Receiver
from tokenmill.kv_transfer.sender import send_pages

SECONDS_FOR_ROOM = 60.0
SECONDS_TO_CONNECT = 30.0
# After a transfer, the call to the prefill worker may take this long to return by itself.
_SECONDS_TO_RETURN = 5.0
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class PrefillOrder:
    ticket: str
    """The argument of the prefill worker's `send`. It holds neither the prompt nor the secret."""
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
        self._reserve_lock = asyncio.Lock()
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
        self.slot.prefiller = lambda prepared, pending: self._prefill(offloading, prepared, pending)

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

    async def reserve(self, receiver: Receiver, pending: PendingRequest, seconds: float) -> None:
        """Wait `seconds` for room, in order of arrival, so that no long prompt starves."""
        deadline = time.monotonic() + seconds
        lock = asyncio.ensure_future(self._reserve_lock.acquire())
        try:
            while not pending.is_aborted:
                if seconds > 0:
                    await asyncio.wait([lock], timeout=_POLL_SECONDS)
                if (lock.done() or seconds == 0) and await receiver.reserve():
                    return
                if time.monotonic() >= deadline:
                    raise TransferError("The decoder's KV cache has no room for the pages.")
                if lock.done():
                    await asyncio.sleep(_POLL_SECONDS)
            raise TransferError("The request was aborted.")
        finally:
            if not lock.cancel():
                self._reserve_lock.release()

    def order(self, receiver: Receiver, request: EngineRequest, number: int) -> PrefillOrder:
        """Sign a ticket for a receiver, which from now on takes a connection."""
        listener = self._listener
        assert listener is not None
        listener.expected[receiver.id] = receiver
        begin, end = receiver.cached_tokens, receiver.length
        digest = prompt_digest(request, number)
        ticket = TransferTicket(listener.host, listener.port, receiver.id, begin, end, digest)
        return PrefillOrder(ticket.signed(self._secret), begin, end)

    @contextlib.asynccontextmanager
    async def _prefill(
        self, offloading: _Offloading, prepared: PreparedRequest, pending: PendingRequest
    ) -> AsyncIterator[None]:
        with handing_over() as receivers:
            if isinstance(request := prepared.engine_request, EngineRequest) and not scores_prompt(
                request
            ):
                await self._receive_all(offloading, prepared.model, request, pending, receivers)
                attach(prepared, receivers)
            yield

    async def _receive_all(
        self,
        offloading: _Offloading,
        model: LoadedModel,
        request: EngineRequest,
        pending: PendingRequest,
        receivers: dict[int, Receiver],
    ) -> None:
        failure = None
        for number, prompt in enumerate(request.prompts):
            count = len(prompt.tokens)
            length = min(count - 1, int(count * (1 - offloading.decoder_share)))
            if length < offloading.min_tokens or pending.is_aborted:
                continue
            receiver = await asyncio.to_thread(Receiver, model, request, number, length)
            if await receiver.lacking_tokens() < offloading.min_tokens:
                continue
            if failure is not None:  # Each further prompt would wait for the same failure.
                count_failure(model, failure)
                continue
            # The request's earlier prompts keep their room until it runs, so a wait is in vain.
            seconds = 0 if receivers else SECONDS_FOR_ROOM
            receivers[number] = receiver
            try:
                await self.reserve(receiver, pending, seconds)
            except TransferError as error:
                del receivers[number]
                if not pending.is_aborted:
                    count_failure(model, str(error))
                continue
            if not receiver.is_over.is_set():
                order = self.order(receiver, request, number)
                await self._receive(offloading.request_prefill, order, receiver, pending)
            failure = receiver.failure

    async def _receive(
        self,
        request_prefill: RequestPrefill,
        order: PrefillOrder,
        receiver: Receiver,
        pending: PendingRequest,
    ) -> None:
        async def request() -> None:
            try:
                await request_prefill(order)
            except Exception as error:
                receiver.fail(str(error) or repr(error))
            receiver.fail("The prefill worker has answered without sending the pages.")

        task = asyncio.create_task(request())
        self._requests.add(task)
        task.add_done_callback(self._requests.discard)
        try:
            await wait_for_pages(receiver, pending)
        finally:
            seconds = _SECONDS_TO_RETURN if receiver.has_succeeded else 0
            asyncio.get_running_loop().call_later(seconds, task.cancel)


def scores_prompt(request: EngineRequest) -> bool:
    """Log probabilities of the prompt need its logits, which no cached page holds."""
    return request.sampling.prompt_top_logprobs is not None


def count_failure(model: LoadedModel, cause: str) -> None:
    """Count a failed prompt that has no reservation. The engine counts the others itself."""
    peers = transfers_of(model).peers
    model.loop.call(lambda _: peers.count_failure(cause))


@contextlib.contextmanager
def handing_over() -> Iterator[dict[int, Receiver]]:
    """Receivers by their prompt's number. They are released unless their request is submitted."""
    receivers: dict[int, Receiver] = {}
    try:
        yield receivers
    except BaseException:
        for receiver in receivers.values():
            receiver.release()
        raise


def attach(prepared: PreparedRequest, receivers: dict[int, Receiver]) -> None:
    assert isinstance(prepared.engine_request, EngineRequest)
    prefills = {number: receiver.result() for number, receiver in receivers.items()}
    prepared.engine_request = replace(prepared.engine_request, prefills=prefills)


async def wait_for_pages(receiver: Receiver, pending: PendingRequest) -> None:
    """Returns when the transfer is over. A connection has its own limit on silence."""
    deadline = time.monotonic() + SECONDS_TO_CONNECT
    ending = asyncio.ensure_future(receiver.is_over.wait())
    try:
        while not receiver.is_over.is_set():
            receiver.model.loop.check()
            if pending.is_aborted:
                receiver.release()
            elif receiver.task is None and time.monotonic() >= deadline:
                receiver.fail("No prefill worker has connected in time.")
            await asyncio.wait([ending], timeout=_POLL_SECONDS)
    finally:
        ending.cancel()
