"""Creating, retrieving and deleting responses."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from functools import partial
from typing import cast

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.contracts.errors import BadRequestError, ContextLengthError
from tokenmill.frontend.request import Chat
from tokenmill.frontend.validation import validate
from tokenmill.server.bodies import (
    Json,
    json_response,
    off_loop,
    read_object,
    report_ignored,
    split_known,
)
from tokenmill.server.errors import ApiError
from tokenmill.server.event_stream import EventStream, with_failure
from tokenmill.server.foreign_fields import refuse_chat_fields, refuse_unsupported
from tokenmill.server.logit_bias import read_logit_bias
from tokenmill.server.middleware.request_log import note
from tokenmill.server.openapi import described
from tokenmill.server.registry.jobs import Tokenize
from tokenmill.server.response_store import ResponseStore
from tokenmill.server.responses.from_events import ResponseWriter, new_id
from tokenmill.server.responses.history import left_out
from tokenmill.server.responses.schema import ResponseBody, kind_of
from tokenmill.server.responses.to_request import Toolbox, field_name, to_request, without_effect
from tokenmill.server.service import ReplyStream, ServedModel, service_of

router = APIRouter(tags=["OpenAI"])

_UNSUPPORTED = {"background": False, "conversation": None, "prompt": None, "n": 1}


@router.post("/v1/responses", **described(ResponseBody, Json, streams=True))
async def create_response(request: Request) -> Response:
    """Answer a conversation with OpenAI's Responses API."""
    service = service_of(request)
    model, body, items, toolbox, headers = await _read(request)
    response_id = new_id("resp")
    note(request, id=response_id)
    writer = await off_loop(request, ResponseWriter, response_id, model.name, body, toolbox)
    stream, dropped = await _start(request, model, response_id, body, items, toolbox)
    if dropped:
        note(request, truncated_items=dropped)
        headers["x-tokenmill-truncated-items"] = str(dropped)
    chunks = _chunks(request, stream, writer, items)
    if body.get("stream"):
        chunks = with_failure(request, chunks, partial(_failure_events, writer))
        return EventStream(chunks, stream.aclose, service.settings.keep_alive_seconds, headers)
    async with contextlib.aclosing(stream):
        async for _ in chunks:
            pass
    return await _as_response(writer.response, headers)


@router.post("/v1/responses/input_tokens", **described(ResponseBody, Json))
async def count_input_tokens(request: Request) -> Response:
    """Count the input tokens that a response would use."""
    model, body, items, toolbox, headers = await _read(request)
    while True:
        chat = (await off_loop(request, to_request, body, items, toolbox, "")).input
        assert isinstance(chat, Chat)
        tokens = await model.call(Tokenize(chat), partial(field_name, toolbox))
        is_cut = len(tokens.ids) >= tokens.context_window and body.get("truncation") == "auto"
        if not is_cut or len(shorter := _without_oldest_turns(items)) == len(items):
            count = {"object": "response.input_tokens", "input_tokens": len(tokens.ids)}
            return json_response(count, headers)
        items = shorter


@router.get("/v1/responses/{response_id}", **described(None, Json))
async def retrieve_response(request: Request, response_id: str) -> Response:
    """Return a stored response."""
    if request.query_params.get("stream", "false").lower() != "false":
        raise BadRequestError("A stored response cannot be streamed again.", "stream")
    service = service_of(request)
    stored = await service.responses.get(service.response_owner, response_id)
    return await _as_response(stored.response, {})


@router.delete("/v1/responses/{response_id}", **described(None, Json))
async def delete_response(request: Request, response_id: str) -> Response:
    """Delete a stored response."""
    service = service_of(request)
    await service.responses.remove(service.response_owner, response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


async def _as_response(response: Json, headers: dict[str, str]) -> Response:
    """In a thread, since a response repeats its tools and may have log probabilities."""
    return await asyncio.to_thread(json_response, response, headers)


async def _read(
    request: Request,
) -> tuple[ServedModel, ResponseBody, list[Json], Toolbox, dict[str, str]]:
    """The model, the body, the whole conversation, its tools and the headers of the reply."""
    service, given = service_of(request), await read_object(request)
    model = service.model(given.get("model"))
    refuse_unsupported(given, _UNSUPPORTED)
    await off_loop(request, refuse_chat_fields, given, ResponseBody)
    given.setdefault("input", [])
    fields, ignored = await off_loop(request, split_known, given, ResponseBody.__annotations__)
    await read_logit_bias(fields, model)
    body = await off_loop(request, validate, ResponseBody, fields)
    items = await _conversation(body, service.responses, service.response_owner)
    toolbox = await off_loop(request, Toolbox, body, items)
    ignored += toolbox.ignored + without_effect(body) + await off_loop(request, left_out, items)
    return model, body, items, toolbox, report_ignored(request, ignored)


async def _conversation(body: ResponseBody, store: ResponseStore, owner: str) -> list[Json]:
    previous = body.get("previous_response_id")
    items: list[Json] = []
    if previous:
        items += (await store.get(owner, previous, "previous_response_id")).conversation
    given = body["input"]
    if isinstance(given, str):
        return [*items, {"role": "user", "content": given}]
    for index, item in enumerate(cast(list[Json], given)):
        if kind_of(item) == "item_reference":
            items.append(await store.item(owner, item["id"], f"input[{index}].id"))
        else:
            items.append(item)
    return items


async def _start(
    request: Request,
    model: ServedModel,
    response_id: str,
    body: ResponseBody,
    items: list[Json],
    toolbox: Toolbox,
) -> tuple[ReplyStream, int]:
    """The reply, and how many items had to go for the prompt to fit."""
    kept, may_trim = items, body.get("truncation") == "auto"
    while True:
        ours = await off_loop(request, to_request, body, kept, toolbox, response_id)
        try:
            stream = await model.stream(
                ours, partial(field_name, toolbox), may_trim, is_whole=not body.get("stream")
            )
        except ContextLengthError:
            if may_trim and len(shorter := _without_oldest_turns(kept)) < len(kept):
                kept = shorter
                continue
            raise
        return stream, len(items) - len(kept)


def _without_oldest_turns(items: list[Json]) -> list[Json]:
    """Drops a quarter of the exchanges, but neither the last one nor any instructions."""
    starts = [index for index, item in enumerate(items) if item.get("role") == "user"]
    if len(starts) < 2:
        return items
    cut = starts[max(1, len(starts) // 4)]
    rules = [item for item in items[:cut] if item.get("role") in ("system", "developer")]
    return rules + items[cut:]


async def _chunks(
    request: Request, stream: ReplyStream, writer: ResponseWriter, inputs: list[Json]
) -> AsyncGenerator[str]:
    yield writer.take_events()
    async for events in stream:
        writer.add(events)
        if text := writer.take_events():
            yield text
    await asyncio.to_thread(writer.finish)  # The last events repeat the whole response.
    note(request, finish=writer.response["status"])
    # Before the last event, since a client may follow up the moment that it has it.
    if writer.response["store"]:
        service = service_of(request)
        await service.responses.add(service.response_owner, writer.response, inputs)
    yield writer.take_events()


def _failure_events(writer: ResponseWriter, failure: ApiError) -> str:
    writer.fail(failure)
    return writer.take_events()
