"""Chat completions and plain completions."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.async_engine import AsyncEngine, AsyncStream
from tokenmill.api.options import ChatRequest, CompletionRequest
from tokenmill.api.results import ChatChunkChoice, ChatCompletion, ChatCompletionChunk, Completion
from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.bodies import json_response, read_object, report_ignored
from tokenmill.server.dialect import to_arguments
from tokenmill.server.errors import aborted, as_api_error
from tokenmill.server.event_stream import EventStream, event
from tokenmill.server.openapi import described
from tokenmill.server.request_log import note
from tokenmill.server.service import note_usage, service_of

router = APIRouter()

_Result = ChatCompletion | ChatCompletionChunk | Completion


@router.post("/v1/chat/completions", **described(ChatRequest, ChatCompletion, streams=True))
async def create_chat_completion(request: Request) -> Response:
    """Answer a conversation."""
    return await _generate(request, ChatRequest, lambda engine: engine.chat.completions.create)


@router.post("/v1/completions", **described(CompletionRequest, Completion, streams=True))
async def create_completion(request: Request) -> Response:
    """Continue a text or a list of token ids, or each of several."""
    return await _generate(request, CompletionRequest, lambda engine: engine.completions.create)


async def _generate(
    request: Request, kind: type, create_of: Callable[[AsyncEngine], Callable[..., Awaitable[Any]]]
) -> Response:
    service, body = service_of(request), await read_object(request)
    model = service.model(body.get("model"))
    arguments, ignored = to_arguments(body, kind)
    headers = report_ignored(request, ignored)
    shows_usage = arguments.get("stream") is True and _ask_for_usage(arguments)
    result = await create_of(model.engine)(**arguments | {"model": model.adapter})
    if not isinstance(result, AsyncStream):
        _finish(request, result, model.name)
        return json_response(result, headers)
    events = _events(request, result, model.name, shows_usage)
    return EventStream(events, result.aclose, service.settings.keep_alive_seconds, headers)


def _ask_for_usage(arguments: dict[str, Any]) -> bool:
    """The log needs it. Returns whether the client wants it too."""
    options = arguments.get("stream_options", {})
    if not isinstance(options, dict) or not isinstance(options.get("include_usage"), bool | None):
        param = "stream_options.include_usage"
        raise BadRequestError(f"{param}: Input should be a valid boolean.", param)
    arguments["stream_options"] = {"include_usage": True}
    return bool(options.get("include_usage"))


async def _events(
    request: Request,
    stream: AsyncStream[ChatCompletionChunk | Completion],
    name: str,
    shows_usage: bool,
) -> AsyncGenerator[str]:
    started: set[int] = set()
    try:
        async for chunk in stream:
            _finish(request, chunk, name)
            for choice in chunk.choices:
                # Clients join every string in the deltas, so the role may come only once.
                if isinstance(choice, ChatChunkChoice) and choice.index in started:
                    choice.delta.role = None
                started.add(choice.index)
            if chunk.choices or shows_usage:
                yield event(chunk.model_dump_json())
    except Exception as error:
        failure = as_api_error(error)
        note(request, finish="error", error=failure.code)
        yield event(json.dumps(failure.body()))
    else:
        yield event("[DONE]")


def _finish(request: Request, result: _Result, name: str) -> None:
    """Log how a result or a chunk ends, and fit it for the wire."""
    result.model = name
    for choice in result.choices:
        if choice.finish_reason == "abort":
            raise aborted()
        if choice.finish_reason is not None:
            note(request, id=result.id, finish=choice.finish_reason)
    if result.usage is not None:
        note_usage(request, result.usage)
        if not service_of(request).settings.enable_debug:
            result.usage.extra = None
