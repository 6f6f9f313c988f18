"""MLC LLM's microserving calls, by which an outside router drives a transfer in three steps."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from functools import partial

from tokenmill.api.async_subscription import run_request
from tokenmill.api.model_slot import PendingRequest
from tokenmill.contracts.errors import BadRequestError, TokenmillError, TransferError
from tokenmill.contracts.request import EngineRequest
from tokenmill.frontend.events import Event
from tokenmill.frontend.prepared import PreparedRequest, prepare
from tokenmill.frontend.request import Request
from tokenmill.kv_transfer import worker
from tokenmill.kv_transfer.protocol import prompt_digest
from tokenmill.kv_transfer.receiver import Receiver

SECONDS_TO_START = 30.0
"""How long a finished transfer keeps its room for `start_generate`."""
_MOST_PREPARED = 1024


@dataclass(frozen=True)
class PrepRecv:
    """On a decoder: reserve room for the prompt up to `end`, which may count from its end."""

    request: Request
    user: str | None
    end: int


@dataclass(frozen=True)
class RemoteSend:
    """On a prefill worker: compute the prompt, and send the decoder the pages that it lacks."""

    ticket: str
    begin: int
    end: int
    request: Request | None
    """Only checked against the decoder's prompt, which comes over the transfer's connection."""


@dataclass(frozen=True)
class StartGenerate:
    """On the decoder: compute the prompt from `begin` on, and what has not arrived, and go on."""

    request: Request
    user: str | None
    begin: int


@dataclass(frozen=True)
class _Reservation:
    key: tuple[object, ...]
    receiver: Receiver


class Microserving:
    def __init__(self, transfer: worker.KvTransfer) -> None:
        """The transfer must be listening."""
        self._transfer = transfer
        self._reserved: dict[_Reservation, asyncio.Task[None]] = {}
        """Oldest first, each with the task that ends it if no request takes it."""

    async def prep_recv(self, step: PrepRecv) -> worker.PrefillOrder:
        prepared = await asyncio.to_thread(prepare, self._transfer.slot.get(), step.request)
        request = _request_of(prepared)
        length = _position(request, step.end, "end")
        if len(self._reserved) >= _MOST_PREPARED:
            raise TransferError(f"{_MOST_PREPARED} prompts are waiting for start_generate already.")
        with worker.handing_over() as receivers:
            receiver = await asyncio.to_thread(Receiver, prepared.model, request, 0, length)
            receivers[0] = receiver
            await self._transfer.reserve(receiver, PendingRequest(None), worker.SECONDS_FOR_ROOM)
        reserved = _Reservation(_key(request, step.user, length), receiver)
        self._reserved[reserved] = asyncio.create_task(self._expire(reserved))
        return self._transfer.order(receiver, request, 0)

    async def remote_send(self, step: RemoteSend) -> None:
        try:
            ticket = self._transfer.verified(step.ticket)
        except TransferError as error:
            raise BadRequestError.at("ticket", f": {error}") from None
        end = step.end
        if step.request is not None:
            prepared = await asyncio.to_thread(prepare, self._transfer.slot.get(), step.request)
            request = _request_of(prepared)
            if prompt_digest(request, 0) != ticket.prompt_digest:
                raise BadRequestError.at("prompts", " is not the one that prep_recv was given.")
            end = _position(request, end, "end")
        if end != ticket.end:
            raise BadRequestError.at("end", f" must be {ticket.end}, as it was for prep_recv.")
        if step.begin > ticket.begin:
            problem = f" may be at most the prefix_matched_length, which is {ticket.begin}."
            raise BadRequestError.at("begin", problem)
        if ticket.begin < ticket.end:
            await self._transfer.send(step.ticket)

    def start_generate(self, step: StartGenerate, streams: bool) -> AsyncGenerator[list[Event]]:
        prefiller = partial(self._take, step.begin, step.user)
        return run_request(self._transfer.slot, step.request, streams, prefiller)

    async def aclose(self) -> None:
        for reserved in list(self._reserved):
            self._reserved.pop(reserved).cancel()
            reserved.receiver.release()
        await self._transfer.close()

    @contextlib.asynccontextmanager
    async def _take(
        self, begin: int, user: object, prepared: PreparedRequest, pending: PendingRequest
    ) -> AsyncIterator[None]:
        request = _request_of(prepared)
        length = _position(request, begin, "begin")
        receiver = self._claim(_key(request, user, length))
        with worker.handing_over() as receivers:
            if receiver is None:
                if length > 0:
                    cause = "No prep_recv had this prompt, user and end, or it has expired."
                    worker.count_failure(prepared.model, cause)
            elif worker.scores_prompt(request):
                receiver.release()
            else:
                receivers[0] = receiver
                if receiver.task is None:
                    receiver.fail("No remote_send has reached the decoder.")
                await worker.wait_for_pages(receiver, pending)
                worker.attach(prepared, receivers)
            yield

    def _claim(self, key: tuple[object, ...]) -> Receiver | None:
        """Of equal requests, one whose pages have come goes first."""
        matches = [reserved for reserved in self._reserved if reserved.key == key]
        if not matches:
            return None
        reserved = max(matches, key=lambda one: one.receiver.has_succeeded)
        self._reserved.pop(reserved).cancel()
        return reserved.receiver

    async def _expire(self, reserved: _Reservation) -> None:
        with contextlib.suppress(TokenmillError):  # The engine has ended.
            await worker.wait_for_pages(reserved.receiver, PendingRequest(None))
            await asyncio.sleep(SECONDS_TO_START)
        del self._reserved[reserved]
        reserved.receiver.release()


def _request_of(prepared: PreparedRequest) -> EngineRequest:
    if (
        not isinstance(prepared.engine_request, EngineRequest)
        or len(prepared.engine_request.prompts) != 1
    ):
        raise BadRequestError.at("prompts", " must be one text, or one list of token ids.")
    return prepared.engine_request


def _position(request: EngineRequest, given: int, param: str) -> int:
    count = len(request.prompts[0].tokens)
    if not -count <= given < count:
        raise BadRequestError(
            f"{param} must be from {-count} to {count - 1}: the prompt has {count} tokens, "
            "and the decoder computes at least the last.",
            param,
        )
    return given % count


def _key(request: EngineRequest, user: object, length: int) -> tuple[object, ...]:
    """MLC LLM's routers put their id of the request into `user`."""
    return user, request.cache_salt, request.adapter, length, prompt_digest(request, 0)
