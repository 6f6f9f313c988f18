"""MLC LLM's microserving calls, by which an outside router drives a transfer in three steps."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from pydantic import Field, StrictBool
from typing_extensions import Required, TypedDict

from tokenmill.api.async_engine import AsyncStream, create_reply
from tokenmill.api.call import Call
from tokenmill.api.completion_call import CompletionCall
from tokenmill.api.kv_transfer import worker
from tokenmill.api.kv_transfer.prompts import prompt_digest
from tokenmill.api.kv_transfer.reception import Reception
from tokenmill.api.model_slot import Arrival
from tokenmill.api.options import CompletionOptions, CompletionRequest, Count, Prompt, TokenId
from tokenmill.api.results import Completion
from tokenmill.api.validation import validate
from tokenmill.contracts.errors import BadRequestError, TokenmillError, TransferError
from tokenmill.contracts.request import Request

SECONDS_TO_START = 30.0
"""How long a finished transfer keeps its room for `start_generate`."""
_MOST_PREPARED = 1024

Position = Annotated[
    TokenId, Field(description="In the prompt. A negative one counts from its end.")
]


class PrepRecvRequest(CompletionRequest, total=False):
    end: Required[Position]


class PrepRecvResponse(TypedDict):
    kv_append_metadata: str
    prefix_matched_length: int


class RemoteSendRequest(CompletionOptions, total=False):
    kv_addr_info: Required[str]
    begin: Required[Count]
    end: Required[Position]
    prompt: Prompt
    """Only checked against the decoder's, which comes over the transfer's connection."""
    recv_rank: Count
    """MLC LLM finds the decoder by it. Here `kv_addr_info` has the address."""
    stream: StrictBool | None


class StartGenerateRequest(CompletionRequest, total=False):
    begin: Required[Position]


@dataclass(frozen=True)
class _Prepared:
    key: tuple[object, ...]
    reception: Reception


class Microserving:
    def __init__(self, transfer: worker.KvTransfer) -> None:
        """The transfer must be listening."""
        self._transfer = transfer
        self._prepared: dict[_Prepared, asyncio.Task[None]] = {}
        """Oldest first, each with the task that ends it if no request takes it."""

    async def prep_recv(self, arguments: Mapping[str, Any]) -> PrepRecvResponse:
        """Reserve room for `prompt[:end]`."""
        completion = dict(await asyncio.to_thread(validate, PrepRecvRequest, arguments))
        end = completion.pop("end")
        call, request = await self._call_of(completion)
        length = _position(request, end, "end")
        if len(self._prepared) >= _MOST_PREPARED:
            raise TransferError(f"{_MOST_PREPARED} prompts are waiting for start_generate already.")
        with worker.handing_over() as receptions:
            reception = await asyncio.to_thread(Reception, call.model, request, 0, length)
            receptions[0] = reception
            await self._transfer.reserve(reception, Arrival(None), worker.SECONDS_FOR_ROOM)
        prepared = _Prepared(_key(request, completion.get("user"), length), reception)
        self._prepared[prepared] = asyncio.create_task(self._expire(prepared))
        order = self._transfer.order(reception, request, 0)
        return {"kv_append_metadata": order.ticket, "prefix_matched_length": order.begin}

    async def remote_send(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Compute the prompt, and send the decoder the pages that it lacks."""
        given = await asyncio.to_thread(validate, RemoteSendRequest, arguments)
        try:
            ticket = self._transfer.verified(given["kv_addr_info"])
        except TransferError as error:
            raise BadRequestError(f"kv_addr_info: {error}", "kv_addr_info") from None
        end = given["end"]
        if "prompt" in given:
            _, request = await self._call_of(
                {"prompt": given["prompt"], "model": given.get("model")}
            )
            if prompt_digest(request, 0) != ticket.prompt_digest:
                raise BadRequestError("prompt is not the one that prep_recv was given.", "prompt")
            end = _position(request, end, "end")
        if end != ticket.end:
            raise BadRequestError(f"end must be {ticket.end}, as it was for prep_recv.", "end")
        if given["begin"] > ticket.begin:
            message = f"begin may be at most the prefix_matched_length, which is {ticket.begin}."
            raise BadRequestError(message, "begin")
        if ticket.begin < ticket.end:
            await self._transfer.send(given["kv_addr_info"])
        return {}

    async def start_generate(
        self, arguments: Mapping[str, Any]
    ) -> Completion | AsyncStream[Completion]:
        """Compute the prompt from `begin` on, and whatever has not arrived, and complete it."""
        completion = dict(await asyncio.to_thread(validate, StartGenerateRequest, arguments))
        prefiller = partial(self._take, completion.pop("begin"), completion.get("user"))
        return await create_reply(self._transfer.slot, CompletionCall, completion, prefiller)

    async def aclose(self) -> None:
        for prepared in list(self._prepared):
            self._prepared.pop(prepared).cancel()
            prepared.reception.release()
        await self._transfer.close()

    async def _call_of(self, completion: Mapping[str, Any]) -> tuple[CompletionCall, Request]:
        call = await asyncio.to_thread(CompletionCall, self._transfer.slot.get(), completion)
        return call, _request_of(call)

    @contextlib.asynccontextmanager
    async def _take(
        self, begin: Any, user: object, call: Call[Any, Any], arrival: Arrival
    ) -> AsyncIterator[None]:
        request = _request_of(call)
        length = _position(request, begin, "begin")
        reception = self._claim(_key(request, user, length))
        with worker.handing_over() as receptions:
            if reception is None:
                if length > 0:
                    cause = "No prep_recv had this prompt, user and end, or it has expired."
                    worker.count_failure(call.model, cause)
            elif worker.scores_prompt(request):
                reception.release()
            else:
                receptions[0] = reception
                if reception.receiver is None:
                    reception.fail("No remote_send has reached the decoder.")
                await worker.wait_for_pages(reception, arrival)
                worker.attach(call, receptions)
            yield

    def _claim(self, key: tuple[object, ...]) -> Reception | None:
        """Of equal requests, one whose pages have come goes first."""
        matches = [prepared for prepared in self._prepared if prepared.key == key]
        if not matches:
            return None
        prepared = max(matches, key=lambda one: one.reception.has_succeeded)
        self._prepared.pop(prepared).cancel()
        return prepared.reception

    async def _expire(self, prepared: _Prepared) -> None:
        with contextlib.suppress(TokenmillError):  # The engine has ended.
            await worker.wait_for_pages(prepared.reception, Arrival(None))
            await asyncio.sleep(SECONDS_TO_START)
        del self._prepared[prepared]
        prepared.reception.release()


def _request_of(call: Call[Any, Any]) -> Request:
    if not isinstance(call.request, Request) or len(call.request.prompts) != 1:
        raise BadRequestError("prompt must be one text, or one list of token ids.", "prompt")
    return call.request


def _position(request: Request, given: Any, param: str) -> int:
    count = len(request.prompts[0].tokens)
    if not -count <= given < count:
        raise BadRequestError(
            f"{param} must be from {-count} to {count - 1}: the prompt has {count} tokens, "
            "and the decoder computes at least the last.",
            param,
        )
    return int(given % count)


def _key(request: Request, user: object, length: int) -> tuple[object, ...]:
    """MLC LLM's routers put their id of the request into `user`."""
    return user, request.cache_salt, request.adapter, length, prompt_digest(request, 0)
