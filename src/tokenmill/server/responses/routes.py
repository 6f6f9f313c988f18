"""Creating, retrieving and deleting responses."""

import contextlib
from collections.abc import AsyncGenerator
from functools import partial
from typing import cast

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.options import ChatRequest
from tokenmill.api.results import ChatCompletionChunk
from tokenmill.api.validation import validate
from tokenmill.contracts.errors import BadRequestError, ContextLengthError
from tokenmill.server.bodies import Json, json_response, read_object, report_ignored, split_known
from tokenmill.server.chunks import ChunkStream
from tokenmill.server.dialect import in_own_terms, refuse_chat_fields, refuse_unsupported
from tokenmill.server.errors import ApiError
from tokenmill.server.event_stream import EventStream, with_failure
from tokenmill.server.openapi import described
from tokenmill.server.request_log import note
from tokenmill.server.responses.builder import ResponseBuilder
from tokenmill.server.responses.items import new_id
from tokenmill.server.responses.options import ResponseRequest, kind_of
from tokenmill.server.responses.store import ResponseStore
from tokenmill.server.responses.to_chat import LOGPROBS, chat_arguments, own_names
from tokenmill.server.responses.tools import Toolbox, toolbox_of
from tokenmill.server.service import ServedModel, service_of

router = APIRouter()

_UNSUPPORTED = {"background": False, "conversation": None, "prompt": None, "n": 1}


@router.post("/v1/responses", **described(ResponseRequest, Json, streams=True))
async def create_response(request: Request) -> Response:
    """Answer input items. The result is OpenAI's Response object."""
    service, body = service_of(request), await read_object(request)
    model = service.model(body.get("model"))
    refuse_unsupported(body, _UNSUPPORTED)
    refuse_chat_fields(body, ChatRequest, ResponseRequest)
    if "previous_response_id" in body:
        body.setdefault("input", [])
    fields, ignored = split_known(body, ResponseRequest.__annotations__)
    options = validate(ResponseRequest, fields)
    toolbox = toolbox_of(options)
    headers = report_ignored(request, ignored + toolbox.ignored + _without_effect(options))
    items = await _conversation(options, service.responses, service.response_owner)

    response_id = new_id("resp")
    note(request, id=response_id)
    stream, dropped = await _start(model, response_id, options, items, toolbox)
    if dropped:
        note(request, truncated_items=dropped)
        headers["x-tokenmill-truncated-items"] = str(dropped)
    builder = ResponseBuilder(response_id, model.name, options, toolbox)
    events = _build(request, builder, stream, items)
    if options.get("stream"):
        events = with_failure(request, events, partial(_failure_events, builder))
        return EventStream(events, stream.aclose, service.settings.keep_alive_seconds, headers)
    async with contextlib.aclosing(stream):
        async for _ in events:
            pass
    return json_response(builder.response, headers)


@router.get("/v1/responses/{response_id}", **described(None, Json))
async def retrieve_response(request: Request, response_id: str) -> Response:
    if request.query_params.get("stream", "false").lower() != "false":
        raise BadRequestError("A stored response cannot be streamed again.", "stream")
    service = service_of(request)
    stored = await service.responses.get(service.response_owner, response_id)
    return json_response(stored.response)


@router.delete("/v1/responses/{response_id}", **described(None, Json))
async def delete_response(request: Request, response_id: str) -> Response:
    service = service_of(request)
    await service.responses.remove(service.response_owner, response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


def _without_effect(options: ResponseRequest) -> list[str]:
    names = [f"include.{name}" for name in options.get("include") or () if name != LOGPROBS]
    if (options.get("text") or {}).get("verbosity"):
        names.append("text.verbosity")
    if (options.get("reasoning") or {}).get("summary"):
        names.append("reasoning.summary")
    return names


async def _conversation(options: ResponseRequest, store: ResponseStore, owner: str) -> list[Json]:
    previous = options.get("previous_response_id")
    items: list[Json] = []
    if previous:
        items += (await store.get(owner, previous, "previous_response_id")).conversation
    given = options["input"]
    if isinstance(given, str):
        return [*items, {"role": "user", "content": given}]
    for index, item in enumerate(cast(list[Json], given)):
        if kind_of(item) == "item_reference":
            items.append(await store.item(owner, item["id"], f"input[{index}].id"))
        else:
            items.append(item)
    return items


async def _start(
    model: ServedModel,
    response_id: str,
    options: ResponseRequest,
    items: list[Json],
    toolbox: Toolbox,
) -> tuple[ChunkStream[ChatCompletionChunk], int]:
    """Also returns how many items had to go."""
    kept, may_trim = items, options.get("truncation") == "auto"
    while True:
        arguments = chat_arguments(options, kept, toolbox)
        try:
            with in_own_terms(own_names(toolbox)):
                stream = await model.stream(
                    "chat",
                    arguments | {"request_id": response_id},
                    is_patient=may_trim,
                    is_whole=not options.get("stream"),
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


async def _build(
    request: Request,
    builder: ResponseBuilder,
    stream: ChunkStream[ChatCompletionChunk],
    inputs: list[Json],
) -> AsyncGenerator[str]:
    yield builder.take_events()
    async for chunk in stream:
        builder.add(chunk)
        if events := builder.take_events():
            yield events
    builder.finish()
    note(request, finish=builder.response["status"])
    # Before the last event, since a client may follow up the moment that it has it.
    if builder.response["store"]:
        service = service_of(request)
        await service.responses.add(service.response_owner, builder.response, inputs)
    yield builder.take_events()


def _failure_events(builder: ResponseBuilder, failure: ApiError) -> str:
    builder.fail(failure)
    return builder.take_events()
