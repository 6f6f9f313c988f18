"""Chat completions, plain completions, embeddings, scores, and outputs for each token."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.openai import results
from tokenmill.api.openai.endpoints import (
    CHAT,
    CLASSIFY,
    COMPLETIONS,
    EMBEDDINGS,
    ENCODE,
    RERANK,
    Endpoint,
)
from tokenmill.api.openai.from_events import Writer
from tokenmill.api.openai.to_request import field_name
from tokenmill.contracts.errors import BadRequestError, FieldPath
from tokenmill.frontend.validation import validate
from tokenmill.server.bodies import Json, json_response, read_object, report_ignored, split_known
from tokenmill.server.errors import openai_body
from tokenmill.server.event_stream import EventStream, sse, with_failure
from tokenmill.server.foreign_fields import own_fields, refuse_unsupported, rename
from tokenmill.server.logit_bias import read_logit_bias
from tokenmill.server.middleware.request_log import note
from tokenmill.server.openapi import described
from tokenmill.server.registry.jobs import Streamed
from tokenmill.server.service import ReplyStream, service_of

router = APIRouter()

_Generated = results.ChatCompletion | results.ChatCompletionChunk | results.Completion

# Fields of other servers that would change the result, with the values that switch them off.
_UNSUPPORTED_IN_POOLING: dict[str, object] = {
    "add_special_tokens": True,
    "late_chunking": False,
    "max_chunks_per_doc": None,
    "rank_fields": ["text"],
    "truncation_direction": "Right",
    "truncation_side": "right",
}


@router.post("/v1/chat/completions", **described(CHAT.body, results.ChatCompletion, streams=True))
async def create_chat_completion(request: Request) -> Response:
    """Answer a conversation."""
    return await generate(request, CHAT)


@router.post("/v1/completions", **described(COMPLETIONS.body, results.Completion, streams=True))
async def create_completion(request: Request) -> Response:
    """Continue a text or a list of token ids, or each of several."""
    return await generate(request, COMPLETIONS)


@router.post("/v1/embeddings", **described(EMBEDDINGS.body, results.Embeddings))
async def create_embeddings(request: Request) -> Response:
    """A vector for each text."""
    return await _pool(request, EMBEDDINGS)


@router.post("/v2/rerank", include_in_schema=False)  # Cohere's newer clients call this.
@router.post("/v1/rerank", **described(RERANK.body, results.Ranking))
async def rerank(request: Request) -> Response:
    """Order documents by how well they answer a query."""
    return await _pool(request, RERANK)


@router.post("/classify", **described(CLASSIFY.body, results.Classifications))
async def classify(request: Request) -> Response:
    """The likeliest class of each text, or pair of texts."""
    return await _pool(request, CLASSIFY)


@router.post("/pooling", **described(ENCODE.body, results.EncodedTexts))
async def encode(request: Request) -> Response:
    """A vector, or a label with its scores, for each token of each text."""
    return await _pool(request, ENCODE)


async def translate(kind: type, to_request: Callable[[Any], Any], fields: Json) -> tuple[Any, Any]:
    """The validated body and our request. In a thread, since a million token ids take seconds."""

    def work() -> tuple[Any, Any]:
        body: Any = validate(kind, fields)
        return body, to_request(body)

    return await asyncio.to_thread(work)


async def generate(
    request: Request,
    endpoint: Endpoint[Any, Any],
    name: str | None = None,
    as_work: Callable[[Any, Any], Streamed] = lambda body, ours: ours,
) -> Response:
    """`name` takes the place of the body's `model`."""
    service, given = service_of(request), await read_object(request)
    model = service.model(name or given.get("model"))
    fields, ignored = own_fields(given, endpoint.body)
    await read_logit_bias(fields, model)
    body, ours = await translate(endpoint.body, endpoint.to_request, fields)
    headers = report_ignored(request, ignored)
    work, names = as_work(body, ours), partial(field_name, body)
    writer = endpoint.writer(body, ours.id, model.name)
    if not body.get("stream"):
        result = await asyncio.to_thread(writer.whole, await model.reply(work, names))
        _finish(request, result)
        return json_response(result, headers)
    stream = await model.stream(work, names)
    chunks = _chunks(request, stream, writer)
    chunks = with_failure(request, chunks, lambda error: sse(json.dumps(openai_body(error))))
    return EventStream(chunks, stream.aclose, service.settings.keep_alive_seconds, headers)


async def _chunks(
    request: Request, stream: ReplyStream, writer: Writer[Any, Any]
) -> AsyncGenerator[str]:
    started: set[int] = set()
    async for events in stream:
        if (chunk := writer.chunk(events)) is None:
            continue
        _finish(request, chunk)
        for choice in chunk.choices:
            # Clients join every string in the deltas, so the role may come only once.
            if isinstance(choice, results.ChatChunkChoice) and choice.index in started:
                choice.delta.role = None
            started.add(choice.index)
        yield sse(chunk.model_dump_json())
    yield sse("[DONE]")


def _finish(request: Request, result: _Generated) -> None:
    """Log how a result or a chunk ends, and fit it for the wire."""
    for choice in result.choices:
        if choice.finish_reason is not None:
            note(request, id=result.id, finish=choice.finish_reason)
    if result.usage is not None and not service_of(request).shows_timings:
        result.usage.extra = None


async def _pool(request: Request, endpoint: Endpoint[Any, None]) -> Response:
    given = await read_object(request)
    model = service_of(request).model(given.get("model"))
    refuse_unsupported(given, _UNSUPPORTED_IN_POOLING)
    window = _take_window(given)
    rename(given, {"truncation": "truncate", "truncate_prompt_tokens": "truncate"})
    fields, ignored = split_known(given, endpoint.body.__annotations__)
    body, ours = await translate(endpoint.body, endpoint.to_request, fields)
    truncates = model.truncates(body.get("truncate"), is_usual=endpoint is RERANK)  # As Cohere.
    ours = replace(ours, truncate=truncates, context_window=window)
    note(request, id=ours.id)
    events = await model.reply(ours, partial(_pooling_field_name, body))
    result = await asyncio.to_thread(endpoint.writer(body, ours.id, model.name).whole, events)
    return json_response(result, report_ignored(request, ignored))


def _take_window(given: Json) -> int | None:
    """vLLM's length of a truncated input, or -1 for the model's window. True takes its place."""
    if (count := given.get("truncate_prompt_tokens")) is None:
        return None
    if type(count) is not int or (count < 1 and count != -1):
        raise BadRequestError.at("truncate_prompt_tokens", " must be -1 or a positive integer.")
    given["truncate_prompt_tokens"] = True
    return count if count > 0 else None


def _pooling_field_name(body: Json, path: FieldPath) -> FieldPath:
    return ("truncate_prompt_tokens",) if path == ("context_window",) else field_name(body, path)
