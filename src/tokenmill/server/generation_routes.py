"""Chat completions and plain completions."""

import json
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.options import ChatRequest, CompletionRequest
from tokenmill.api.results import ChatChunkChoice, ChatCompletion, ChatCompletionChunk, Completion
from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.bodies import json_response, read_object, report_ignored
from tokenmill.server.chunks import ChunkStream
from tokenmill.server.dialect import to_arguments
from tokenmill.server.event_stream import EventStream, event, with_failure
from tokenmill.server.models.jobs import Operation
from tokenmill.server.openapi import described
from tokenmill.server.request_log import note
from tokenmill.server.service import service_of

router = APIRouter()

_Result = ChatCompletion | ChatCompletionChunk | Completion


@router.post("/v1/chat/completions", **described(ChatRequest, ChatCompletion, streams=True))
async def create_chat_completion(request: Request) -> Response:
    """Answer a conversation."""
    return await generate(request, ChatRequest, "chat")


@router.post("/v1/completions", **described(CompletionRequest, Completion, streams=True))
async def create_completion(request: Request) -> Response:
    """Continue a text or a list of token ids, or each of several."""
    return await generate(request, CompletionRequest, "complete")


async def generate(
    request: Request, kind: type, operation: Operation, name: str | None = None
) -> Response:
    service, body = service_of(request), await read_object(request)
    model = service.model(name or body.get("model"))
    arguments, ignored = to_arguments(body, kind)
    headers = report_ignored(request, ignored)
    if arguments.get("stream") is not True:
        result = await model.call(operation, arguments)
        _finish(request, result, model.name)
        return json_response(result, headers)
    shows_usage = _wants_usage(arguments)
    stream = await model.stream(operation, arguments)
    events = _events(request, stream, model.name, shows_usage)
    events = with_failure(request, events, lambda error: event(json.dumps(error.body())))
    return EventStream(events, stream.aclose, service.settings.keep_alive_seconds, headers)


def _wants_usage(arguments: dict[str, Any]) -> bool:
    options = arguments.get("stream_options", {})
    if not isinstance(options, dict) or not isinstance(options.get("include_usage"), bool | None):
        param = "stream_options.include_usage"
        raise BadRequestError(f"{param}: Input should be a valid boolean.", param)
    return bool(options.get("include_usage"))


async def _events(
    request: Request,
    stream: ChunkStream[ChatCompletionChunk | Completion],
    name: str,
    shows_usage: bool,
) -> AsyncGenerator[str]:
    started: set[int] = set()
    async for chunk in stream:
        _finish(request, chunk, name)
        for choice in chunk.choices:
            # Clients join every string in the deltas, so the role may come only once.
            if isinstance(choice, ChatChunkChoice) and choice.index in started:
                choice.delta.role = None
            started.add(choice.index)
        if chunk.choices or shows_usage:
            yield event(chunk.model_dump_json())
    yield event("[DONE]")


def _finish(request: Request, result: _Result, name: str) -> None:
    """Log how a result or a chunk ends, and fit it for the wire."""
    result.model = name
    for choice in result.choices:
        if choice.finish_reason is not None:
            note(request, id=result.id, finish=choice.finish_reason)
    if result.usage is not None and not service_of(request).settings.enable_debug:
        result.usage.extra = None
