"""Creating a message, and counting its prompt's tokens."""

import json
import secrets
from collections.abc import AsyncGenerator
from functools import partial

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.frontend.request import Chat
from tokenmill.frontend.request import Request as OurRequest
from tokenmill.frontend.validation import validate
from tokenmill.server.anthropic.from_events import MessageWriter
from tokenmill.server.anthropic.ignored import nested_options
from tokenmill.server.anthropic.schema import CountBody, MessageBody
from tokenmill.server.anthropic.to_request import field_name, to_chat, to_request, without_effect
from tokenmill.server.bodies import (
    Json,
    json_response,
    off_loop,
    read_known,
    read_object,
    report_ignored,
    split_known,
)
from tokenmill.server.errors import anthropic_body
from tokenmill.server.event_stream import EventStream, sse, with_failure
from tokenmill.server.foreign_fields import refuse_chat_fields, refuse_unsupported
from tokenmill.server.middleware.request_log import note
from tokenmill.server.openapi import described
from tokenmill.server.registry.jobs import Tokenize
from tokenmill.server.service import ReplyStream, service_of

router = APIRouter(prefix="/v1/messages", tags=["Anthropic"])

_UNSUPPORTED: dict[str, object] = {"mcp_servers": [], "container": None}
_PING = sse('{"type": "ping"}', "ping")


@router.post("", **described(MessageBody, Json, streams=True))
async def create_message(request: Request) -> Response:
    """Answer a conversation. The result is Anthropic's Message object."""
    service, given = service_of(request), await read_object(request)
    model = service.model(given.get("model"))
    body, ours, ignored = await off_loop(request, _translate, given)
    names, headers = partial(field_name, body), report_ignored(request, ignored)
    note(request, id=ours.id)
    writer = MessageWriter(ours.id, model.name, body.get("stop_sequences") or ())
    if not body.get("stream"):
        writer.add(await model.reply(ours, names))
        note(request, finish=writer.message["stop_reason"])
        return json_response(writer.message, headers)
    stream = await model.stream(ours, names)
    chunks = with_failure(
        request,
        _chunks(request, stream, writer),
        lambda error: sse(json.dumps(anthropic_body(error)), "error"),
    )
    seconds = service.settings.keep_alive_seconds
    return EventStream(chunks, stream.aclose, seconds, headers, keep_alive=_PING)


@router.post("/count_tokens", **described(CountBody, Json))
async def count_tokens(request: Request) -> Response:
    """Count the input tokens that a message would use, including cached ones."""
    fields, ignored = await read_known(request, CountBody)
    model = service_of(request).model(fields.get("model"))
    body, chat, unused = await off_loop(request, _translate_count, fields)
    tokens = await model.call(Tokenize(chat), partial(field_name, body))
    headers = report_ignored(request, ignored + unused)
    return json_response({"input_tokens": len(tokens.ids)}, headers)


def _translate(given: Json) -> tuple[MessageBody, OurRequest, list[str]]:
    """The validated body, our request, and the names of the fields without effect."""
    refuse_unsupported(given, _UNSUPPORTED)
    refuse_chat_fields(given, MessageBody)
    fields, ignored = split_known(given, MessageBody.__annotations__)
    body = validate(MessageBody, fields)
    ignored += without_effect(body) + nested_options(fields)
    return body, to_request(body, f"msg_{secrets.token_hex(12)}"), ignored


def _translate_count(fields: Json) -> tuple[CountBody, Chat, list[str]]:
    body = validate(CountBody, fields)
    return body, to_chat(body), without_effect(body) + nested_options(fields)


async def _chunks(
    request: Request, stream: ReplyStream, writer: MessageWriter
) -> AsyncGenerator[str]:
    async for events in stream:
        if text := writer.add(events):
            yield text
    note(request, finish=writer.message["stop_reason"])
