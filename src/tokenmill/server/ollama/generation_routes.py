"""Ollama's chat and generate."""

import contextlib
import json
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.validation import validate
from tokenmill.server.bodies import Json, json_response, read_object, report_ignored, split_known
from tokenmill.server.chunks import ChunkStream
from tokenmill.server.dialect import in_own_terms, refuse_unsupported
from tokenmill.server.event_stream import EventStream, with_failure
from tokenmill.server.models.jobs import Operation
from tokenmill.server.ollama import to_chat
from tokenmill.server.ollama.options import GenerateRequest, OllamaChatRequest
from tokenmill.server.ollama.replies import Reply
from tokenmill.server.openapi import described
from tokenmill.server.request_log import note
from tokenmill.server.service import ServedModel, service_of

router = APIRouter(prefix="/api")

_UNSUPPORTED: dict[str, object] = {"suffix": "", "template": "", "context": []}


class Asked:
    """One of Ollama's requests, checked."""

    def __init__(self, request: Request, kind: type, body: Json) -> None:
        self.started = time.monotonic()
        refuse_unsupported(body, _UNSUPPORTED)
        known, self.ignored = split_known(body, kind.__annotations__)
        self.fields: Mapping[str, Any] = validate(kind, known)
        self.model: ServedModel = service_of(request).model(
            self.fields.get("model"), self.fields.get("keep_alive")
        )
        if "keep_alive" in known and not service_of(request).models.has_idle_times:
            self.ignored.append("keep_alive")

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started


@router.post("/chat", **described(OllamaChatRequest, Json))
async def ollama_chat(request: Request) -> Response:
    """Answer a conversation. Without messages, load the model, or unload it."""
    asked = Asked(request, OllamaChatRequest, await read_object(request))
    reply = Reply(asked.model.name, is_chat=True)
    if not asked.fields.get("messages"):
        return await _load_or_unload(request, asked, reply)
    arguments = to_chat.chat_arguments(asked.fields, asked.fields["messages"])
    return await _generate(request, asked, reply, "chat", arguments)


@router.post("/generate", **described(GenerateRequest, Json))
async def ollama_generate(request: Request) -> Response:
    """Answer a prompt, through the chat template unless it is raw or the model has none."""
    asked = Asked(request, GenerateRequest, await read_object(request))
    fields, reply = asked.fields, Reply(asked.model.name, is_chat=False)
    if not fields.get("prompt") and not fields.get("images"):
        return await _load_or_unload(request, asked, reply)
    if fields.get("raw") or (await asked.model.describe()).use not in ("chat", "caption"):
        return await _generate(request, asked, reply, "complete", to_chat.raw_arguments(fields))
    arguments = to_chat.chat_arguments(fields, to_chat.turns_of_prompt(fields))
    return await _generate(request, asked, reply, "chat", arguments)


async def _load_or_unload(request: Request, asked: Asked, reply: Reply) -> Response:
    if asked.model.idle_seconds == 0:
        reply.done_reason = "unload"
        await service_of(request).models.unload(asked.model.offer.entry.name)
    else:
        reply.done_reason = "load"
        await asked.model.call("load")
    return json_response(reply.last_record(asked.seconds), report_ignored(request, asked.ignored))


async def _generate(
    request: Request, asked: Asked, reply: Reply, operation: Operation, own: Json
) -> Response:
    arguments, ignored = to_chat.common_arguments(asked.fields)
    headers = report_ignored(request, asked.ignored + ignored)
    streams = asked.fields.get("stream") is not False
    with in_own_terms(to_chat.OWN_NAMES):
        stream = await asked.model.stream(operation, arguments | own, is_whole=not streams)
    if streams:
        lines = _lines(request, asked, reply, stream)
        return EventStream(
            with_failure(request, lines, lambda error: _line(error.ollama_body())),
            stream.aclose,
            service_of(request).settings.keep_alive_seconds,
            headers,
            keep_alive=_line(reply.record()),
            media_type="application/x-ndjson",
        )
    async with contextlib.aclosing(stream):
        async for chunk in stream:
            reply.add(chunk)
    return json_response(_last_record(request, asked, reply), headers)


async def _lines(
    request: Request, asked: Asked, reply: Reply, stream: ChunkStream[Any]
) -> AsyncGenerator[str]:
    async for chunk in stream:
        reply.add(chunk)
        if reply.has_news:
            yield _line(reply.record())
    if reply.has_calls:
        yield _line(reply.record(with_calls=True))
    yield _line(_last_record(request, asked, reply))


def _last_record(request: Request, asked: Asked, reply: Reply) -> Json:
    note(request, finish=reply.done_reason)
    return reply.last_record(asked.seconds)


def _line(record: Json) -> str:
    return json.dumps(record) + "\n"
