"""Creating a message, and counting its prompt's tokens."""

import contextlib
import json
import secrets
from collections.abc import AsyncGenerator

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.options import ChatRequest
from tokenmill.api.results import ChatCompletionChunk
from tokenmill.api.validation import validate
from tokenmill.server.anthropic.builder import MessageBuilder
from tokenmill.server.anthropic.options import CountRequest, MessageRequest
from tokenmill.server.anthropic.to_chat import Translation
from tokenmill.server.bodies import Json, json_response, read_object, report_ignored, split_known
from tokenmill.server.chunks import ChunkStream
from tokenmill.server.dialect import in_own_terms, refuse_chat_fields, refuse_unsupported
from tokenmill.server.event_stream import EventStream, event, with_failure
from tokenmill.server.openapi import described
from tokenmill.server.request_log import note
from tokenmill.server.service import service_of

router = APIRouter(prefix="/v1/messages")

_UNSUPPORTED: dict[str, object] = {"mcp_servers": [], "container": None}
_PING = event('{"type": "ping"}', "ping")


@router.post("", **described(MessageRequest, Json, streams=True))
async def create_message(request: Request) -> Response:
    """Answer a conversation. The result is Anthropic's Message object."""
    service, body = service_of(request), await read_object(request)
    model = service.model(body.get("model"))
    refuse_unsupported(body, _UNSUPPORTED)
    refuse_chat_fields(body, ChatRequest, MessageRequest)
    fields, ignored = split_known(body, MessageRequest.__annotations__)
    options = validate(MessageRequest, fields)
    translation = Translation(options)
    headers = report_ignored(request, ignored + translation.ignored)

    message_id, streams = f"msg_{secrets.token_hex(12)}", bool(options.get("stream"))
    note(request, id=message_id)
    arguments = translation.chat_arguments() | {"request_id": message_id}
    with in_own_terms(translation.own_names()):
        stream = await model.stream("chat", arguments, is_whole=not streams)
    builder = MessageBuilder(message_id, model.name, options.get("stop_sequences") or ())
    events = _build(request, builder, stream)
    if streams:
        events = with_failure(
            request, events, lambda error: event(json.dumps(error.anthropic_body()), "error")
        )
        seconds = service.settings.keep_alive_seconds
        return EventStream(events, stream.aclose, seconds, headers, keep_alive=_PING)
    async with contextlib.aclosing(stream):
        async for _ in events:
            pass
    return json_response(builder.message, headers)


@router.post("/count_tokens", **described(CountRequest, Json))
async def count_tokens(request: Request) -> Response:
    """As many as a message's usage would have, cached or not."""
    fields, ignored = split_known(await read_object(request), CountRequest.__annotations__)
    model = service_of(request).model(fields.get("model"))
    translation = Translation(validate(CountRequest, fields))
    with in_own_terms(translation.own_names()):
        counted = await model.call("tokenize", translation.prompt_arguments())
    headers = report_ignored(request, ignored + translation.ignored)
    return json_response({"input_tokens": counted.count}, headers)


async def _build(
    request: Request, builder: MessageBuilder, stream: ChunkStream[ChatCompletionChunk]
) -> AsyncGenerator[str]:
    yield builder.start(await stream.prompt_tokens())
    async for chunk in stream:
        if events := builder.add(chunk):
            yield events
    note(request, finish=builder.message["stop_reason"])
    yield builder.finish()
