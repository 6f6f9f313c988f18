"""Ollama's chat, generate and two routes for embeddings, and wde's route for a reranker."""

import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.frontend.events import Event, Scores, Vectors
from tokenmill.frontend.request import Chat, Completions, EmbedRequest, RerankRequest
from tokenmill.frontend.validation import validate
from tokenmill.ir.arrays import F32
from tokenmill.server.bodies import (
    Json,
    json_response,
    off_loop,
    read_object,
    report_ignored,
    split_known,
)
from tokenmill.server.errors import ollama_body
from tokenmill.server.event_stream import EventStream, with_failure
from tokenmill.server.foreign_fields import refuse_unsupported
from tokenmill.server.middleware.request_log import note
from tokenmill.server.ollama.from_events import RecordWriter, nanoseconds, ndjson_line
from tokenmill.server.ollama.leniency import in_lower_case
from tokenmill.server.ollama.schema import (
    EmbedBody,
    GenerateBody,
    OldEmbedBody,
    OllamaChatBody,
    PairBody,
)
from tokenmill.server.ollama.to_request import (
    chat_input,
    context_of,
    field_name,
    generate_input,
    pooling_window,
    to_request,
)
from tokenmill.server.openapi import described
from tokenmill.server.replies import reply_size, write_reply
from tokenmill.server.service import ReplyStream, service_of
from tokenmill.system.offload import offload_if_large

router = APIRouter(prefix="/api", tags=["Ollama"])

_UNSUPPORTED: dict[str, object] = {"_debug_render_only": False}


class _OllamaRequest:
    """One HTTP request with its validated body and its model."""

    def __init__(self, request: Request, body: Any, ignored: list[str]) -> None:
        self.request = request
        self.body = body
        self.ignored = ignored
        self._started = time.monotonic()
        self.field_names = partial(field_name, body)
        self.service = service_of(request)
        self.model = self.service.model(body.get("model"), body.get("keep_alive"))
        self.model_name: str = body.get("model") or self.model.name
        """A reply repeats the client's spelling."""
        if "keep_alive" in body and not self.service.models.has_idle_times:
            self.ignored.append("keep_alive")

    @classmethod
    async def read(cls, request: Request, kind: type) -> "_OllamaRequest":
        def parse(given: Json) -> tuple[Any, list[str]]:
            given = in_lower_case(given)
            refuse_unsupported(given, _UNSUPPORTED)
            fields, ignored = split_known(given, kind.__annotations__)
            return validate(kind, fields), ignored

        return cls(request, *await off_loop(request, parse, await read_object(request)))

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def truncates(self, is_usual: bool) -> bool:
        return self.model.truncates(self.body.get("truncate"), is_usual)


@router.post("/chat", **described(OllamaChatBody, Json))
async def ollama_chat(request: Request) -> Response:
    """Answer a conversation. A request without messages only loads or unloads the model."""
    incoming = await _OllamaRequest.read(request, OllamaChatBody)
    writer = RecordWriter(incoming.model_name, is_chat=True)
    if not incoming.body.get("messages"):
        return await _load_or_unload(incoming, writer)
    return await _generate(incoming, writer, await off_loop(request, chat_input, incoming.body))


@router.post("/generate", **described(GenerateBody, Json))
async def ollama_generate(request: Request) -> Response:
    """Answer a prompt. The chat template is applied unless `raw` is set or the model has none."""
    incoming = await _OllamaRequest.read(request, GenerateBody)
    body, writer = incoming.body, RecordWriter(incoming.model_name, is_chat=False)
    if not any(map(body.get, ("prompt", "images", "suffix"))):
        return await _load_or_unload(incoming, writer)
    use = "complete" if body.get("raw") else (await incoming.model.describe()).use
    given, ignored = await off_loop(request, generate_input, body, use)
    incoming.ignored += ignored
    return await _generate(incoming, writer, given, context_of(body, use))


@router.post("/embed", **described(EmbedBody, Json))
async def ollama_embed(request: Request) -> Response:
    """Return a normalized embedding for each text."""
    incoming = await _OllamaRequest.read(request, EmbedBody)
    body = incoming.body
    if not body.get("input"):
        await incoming.model.call("load")
        return _pooled_response(incoming, embeddings=[])
    texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
    ours = EmbedRequest(texts, dimensions=await _dimensions(incoming))
    vectors = await _pool(incoming, ours, usually_truncates=True)
    assert isinstance(vectors, Vectors)
    result = {
        "model": incoming.model_name,
        "embeddings": map(_of_length_one, vectors.rows),
        "total_duration": nanoseconds(incoming.seconds),
        "prompt_eval_count": vectors.prompt_tokens,
    }
    headers = report_ignored(request, incoming.ignored)
    return await write_reply(reply_size([vectors]), lambda: result, headers)


@router.post("/embeddings", **described(OldEmbedBody, Json))
async def ollama_embeddings(request: Request) -> Response:
    """Return the embedding of one text as the model gives it. This is Ollama's older route."""
    incoming = await _OllamaRequest.read(request, OldEmbedBody)
    if not incoming.body.get("prompt"):
        await incoming.model.call("load")
        return _pooled_response(incoming, embedding=[])
    vectors = await _pool(incoming, EmbedRequest([incoming.body["prompt"]]))
    assert isinstance(vectors, Vectors)
    return _pooled_response(incoming, embedding=vectors.rows[0].tolist())


@router.post("/reranker", **described(PairBody, Json))
async def score_pair(request: Request) -> Response:
    """Return a reranker's raw score for a query and one passage."""
    incoming = await _OllamaRequest.read(request, PairBody)
    ours = RerankRequest(incoming.body["query"], [incoming.body["passage"]], raw_scores=True)
    result = await _pool(incoming, ours)
    assert isinstance(result, Scores)
    return _pooled_response(incoming, score=float(result.scores[0, 0]))


async def _load_or_unload(incoming: _OllamaRequest, writer: RecordWriter) -> Response:
    if incoming.model.idle_seconds == 0:
        writer.done_reason = "unload"
        await incoming.service.models.unload(incoming.model.served_name.entry.name)
    else:
        writer.done_reason = "load"
        await incoming.model.call("load")
    headers = report_ignored(incoming.request, incoming.ignored)
    return json_response(writer.last_record(incoming.seconds), headers)


async def _generate(
    incoming: _OllamaRequest,
    writer: RecordWriter,
    given: Chat | Completions,
    context: list[int] | None = None,
) -> Response:
    ours, ignored = await off_loop(incoming.request, to_request, incoming.body, given)
    ours = replace(ours, context=context, drops_history=incoming.truncates(is_usual=True))
    headers = report_ignored(incoming.request, incoming.ignored + ignored)
    if incoming.body.get("stream") is False:
        writer.add(events := await incoming.model.reply(ours, incoming.field_names))
        record = _last_record(incoming, writer)
        return await offload_if_large(reply_size(events), json_response, record, headers)
    stream = await incoming.model.stream(ours, incoming.field_names)
    lines = _lines(incoming, stream, writer)
    return EventStream(
        with_failure(incoming.request, lines, lambda error: ndjson_line(ollama_body(error))),
        stream.aclose,
        incoming.service.settings.keep_alive_seconds,
        headers,
        keep_alive=ndjson_line(writer.record()),
        media_type="application/x-ndjson",
    )


async def _lines(
    incoming: _OllamaRequest, stream: ReplyStream, writer: RecordWriter
) -> AsyncGenerator[str]:
    async for events in stream:
        writer.add(events)
        if writer.has_news:
            yield ndjson_line(writer.record())
    if writer.has_calls:
        yield ndjson_line(writer.record(with_calls=True))
    yield ndjson_line(_last_record(incoming, writer))


def _last_record(incoming: _OllamaRequest, writer: RecordWriter) -> Json:
    note(incoming.request, finish=writer.done_reason)
    return writer.last_record(incoming.seconds)


async def _dimensions(incoming: _OllamaRequest) -> int | None:
    """Ollama gives the whole vector for a number that is out of range."""
    if not (asked := incoming.body.get("dimensions")):
        return None
    if 0 < asked <= ((await incoming.model.describe()).embedding_width or 0):
        return int(asked)
    incoming.ignored.append("dimensions")
    return None


async def _pool(
    incoming: _OllamaRequest, ours: EmbedRequest | RerankRequest, usually_truncates: bool = False
) -> Event:
    window, ignored = await off_loop(incoming.request, pooling_window, incoming.body)
    incoming.ignored += ignored
    ours = replace(ours, truncate=incoming.truncates(usually_truncates), context_window=window)
    note(incoming.request, id=ours.id)
    *_, result = await incoming.model.reply(ours, incoming.field_names)
    return result


def _of_length_one(row: F32) -> list[float]:
    wide = row.astype(np.float64)
    return list((wide / max(np.sqrt(np.square(wide).sum()), 1e-12)).tolist())


def _pooled_response(incoming: _OllamaRequest, **fields: object) -> Response:
    headers = report_ignored(incoming.request, incoming.ignored)
    return json_response({"model": incoming.model_name, **fields}, headers)
