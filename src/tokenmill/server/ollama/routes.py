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


class _Exchange:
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
    async def read(cls, request: Request, kind: type) -> "_Exchange":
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
    exchange = await _Exchange.read(request, OllamaChatBody)
    writer = RecordWriter(exchange.model_name, is_chat=True)
    if not exchange.body.get("messages"):
        return await _load_or_unload(exchange, writer)
    return await _generate(exchange, writer, await off_loop(request, chat_input, exchange.body))


@router.post("/generate", **described(GenerateBody, Json))
async def ollama_generate(request: Request) -> Response:
    """Answer a prompt. The chat template is applied unless `raw` is set or the model has none."""
    exchange = await _Exchange.read(request, GenerateBody)
    body, writer = exchange.body, RecordWriter(exchange.model_name, is_chat=False)
    if not any(map(body.get, ("prompt", "images", "suffix"))):
        return await _load_or_unload(exchange, writer)
    use = "complete" if body.get("raw") else (await exchange.model.describe()).use
    given, ignored = await off_loop(request, generate_input, body, use)
    exchange.ignored += ignored
    return await _generate(exchange, writer, given, context_of(body, use))


@router.post("/embed", **described(EmbedBody, Json))
async def ollama_embed(request: Request) -> Response:
    """Return a normalized embedding for each text."""
    exchange = await _Exchange.read(request, EmbedBody)
    body = exchange.body
    if not body.get("input"):
        await exchange.model.call("load")
        return _pooled_response(exchange, embeddings=[])
    texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
    ours = EmbedRequest(texts, dimensions=await _dimensions(exchange))
    vectors = await _pool(exchange, ours, usually_truncates=True)
    assert isinstance(vectors, Vectors)
    result = {
        "model": exchange.model_name,
        "embeddings": map(_of_length_one, vectors.rows),
        "total_duration": nanoseconds(exchange.seconds),
        "prompt_eval_count": vectors.prompt_tokens,
    }
    headers = report_ignored(request, exchange.ignored)
    return await write_reply(reply_size([vectors]), lambda: result, headers)


@router.post("/embeddings", **described(OldEmbedBody, Json))
async def ollama_embeddings(request: Request) -> Response:
    """Return the embedding of one text as the model gives it. This is Ollama's older route."""
    exchange = await _Exchange.read(request, OldEmbedBody)
    if not exchange.body.get("prompt"):
        await exchange.model.call("load")
        return _pooled_response(exchange, embedding=[])
    vectors = await _pool(exchange, EmbedRequest([exchange.body["prompt"]]))
    assert isinstance(vectors, Vectors)
    return _pooled_response(exchange, embedding=vectors.rows[0].tolist())


@router.post("/reranker", **described(PairBody, Json))
async def score_pair(request: Request) -> Response:
    """Return a reranker's raw score for a query and one passage."""
    exchange = await _Exchange.read(request, PairBody)
    ours = RerankRequest(exchange.body["query"], [exchange.body["passage"]], raw_scores=True)
    result = await _pool(exchange, ours)
    assert isinstance(result, Scores)
    return _pooled_response(exchange, score=float(result.scores[0, 0]))


async def _load_or_unload(exchange: _Exchange, writer: RecordWriter) -> Response:
    if exchange.model.idle_seconds == 0:
        writer.done_reason = "unload"
        await exchange.service.models.unload(exchange.model.served_name.entry.name)
    else:
        writer.done_reason = "load"
        await exchange.model.call("load")
    headers = report_ignored(exchange.request, exchange.ignored)
    return json_response(writer.last_record(exchange.seconds), headers)


async def _generate(
    exchange: _Exchange,
    writer: RecordWriter,
    given: Chat | Completions,
    context: list[int] | None = None,
) -> Response:
    ours, ignored = await off_loop(exchange.request, to_request, exchange.body, given)
    ours = replace(ours, context=context, drops_history=exchange.truncates(is_usual=True))
    headers = report_ignored(exchange.request, exchange.ignored + ignored)
    if exchange.body.get("stream") is False:
        writer.add(events := await exchange.model.reply(ours, exchange.field_names))
        record = _last_record(exchange, writer)
        return await offload_if_large(reply_size(events), json_response, record, headers)
    stream = await exchange.model.stream(ours, exchange.field_names)
    lines = _lines(exchange, stream, writer)
    return EventStream(
        with_failure(exchange.request, lines, lambda error: ndjson_line(ollama_body(error))),
        stream.aclose,
        exchange.service.settings.keep_alive_seconds,
        headers,
        keep_alive=ndjson_line(writer.record()),
        media_type="application/x-ndjson",
    )


async def _lines(
    exchange: _Exchange, stream: ReplyStream, writer: RecordWriter
) -> AsyncGenerator[str]:
    async for events in stream:
        writer.add(events)
        if writer.has_news:
            yield ndjson_line(writer.record())
    if writer.has_calls:
        yield ndjson_line(writer.record(with_calls=True))
    yield ndjson_line(_last_record(exchange, writer))


def _last_record(exchange: _Exchange, writer: RecordWriter) -> Json:
    note(exchange.request, finish=writer.done_reason)
    return writer.last_record(exchange.seconds)


async def _dimensions(exchange: _Exchange) -> int | None:
    """Ollama gives the whole vector for a number that is out of range."""
    if not (asked := exchange.body.get("dimensions")):
        return None
    if 0 < asked <= ((await exchange.model.describe()).embedding_width or 0):
        return int(asked)
    exchange.ignored.append("dimensions")
    return None


async def _pool(
    exchange: _Exchange, ours: EmbedRequest | RerankRequest, usually_truncates: bool = False
) -> Event:
    window, ignored = await off_loop(exchange.request, pooling_window, exchange.body)
    exchange.ignored += ignored
    ours = replace(ours, truncate=exchange.truncates(usually_truncates), context_window=window)
    note(exchange.request, id=ours.id)
    *_, result = await exchange.model.reply(ours, exchange.field_names)
    return result


def _of_length_one(row: F32) -> list[float]:
    wide = row.astype(np.float64)
    return list((wide / max(np.sqrt(np.square(wide).sum()), 1e-12)).tolist())


def _pooled_response(exchange: _Exchange, **fields: object) -> Response:
    headers = report_ignored(exchange.request, exchange.ignored)
    return json_response({"model": exchange.model_name, **fields}, headers)
