"""Chat completions, plain completions, embeddings, scores, and outputs for each token."""

from collections.abc import AsyncGenerator, Callable, Sequence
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
from tokenmill.api.openai.from_events import GenerationWriter, without_scores
from tokenmill.api.openai.to_request import field_name
from tokenmill.contracts.errors import BadRequestError, FieldPath
from tokenmill.frontend.events import Event, Logprobs, PromptLogprobs
from tokenmill.frontend.validation import validate
from tokenmill.server.bodies import (
    Json,
    body_size,
    off_loop,
    read_object,
    report_ignored,
    split_known,
)
from tokenmill.server.event_stream import EventStream, openai_error_event, sse, with_failure
from tokenmill.server.foreign_fields import own_fields, refuse_unsupported, rename
from tokenmill.server.logit_bias import read_logit_bias
from tokenmill.server.middleware.request_log import note
from tokenmill.server.openapi import described
from tokenmill.server.registry.jobs import Streamed
from tokenmill.server.replies import lazy_json, reply_size, write_reply
from tokenmill.server.service import ReplyStream, service_of
from tokenmill.system.offload import offload_if_large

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


@router.post(
    "/v1/chat/completions",
    tags=["OpenAI"],
    **described(CHAT.body, results.ChatCompletion, streams=True),
)
async def create_chat_completion(request: Request) -> Response:
    """Answer a conversation."""
    return await generate(request, CHAT)


@router.post(
    "/v1/completions",
    tags=["OpenAI"],
    **described(COMPLETIONS.body, results.Completion, streams=True),
)
async def create_completion(request: Request) -> Response:
    """Continue a text or a list of token ids, or each of several such prompts."""
    return await generate(request, COMPLETIONS)


@router.post("/v1/embeddings", tags=["OpenAI"], **described(EMBEDDINGS.body, results.Embeddings))
async def create_embeddings(request: Request) -> Response:
    """Return an embedding for each text."""
    return await pool(request, EMBEDDINGS, await read_object(request))


# Cohere's API truncates by default, and its newer clients call /v2/rerank.
@router.post("/v2/rerank", tags=["Cohere"], include_in_schema=False)
@router.post("/v1/rerank", tags=["Cohere"], **described(RERANK.body, results.Ranking))
async def rerank(request: Request) -> Response:
    """Order documents by how well they answer a query."""
    return await pool(request, RERANK, await read_object(request), usually_truncates=True)


@router.post("/classify", tags=["vLLM"], **described(CLASSIFY.body, results.Classifications))
async def classify(request: Request) -> Response:
    """Return the likeliest class of each text, or of each pair of texts."""
    return await pool(request, CLASSIFY, await read_object(request))


@router.post("/pooling", tags=["vLLM"], **described(ENCODE.body, results.EncodedTexts))
async def encode(request: Request) -> Response:
    """Return a vector, or a label with its scores, for each token of each text."""
    return await pool(request, ENCODE, await read_object(request))


async def translate(
    request: Request, kind: type, to_request: Callable[[Any], Any], fields: Json
) -> tuple[Any, Any]:
    """The validated body and our request."""

    def work() -> tuple[Any, Any]:
        body: Any = validate(kind, fields)
        return body, to_request(body)

    return await off_loop(request, work)


async def generate(
    request: Request,
    endpoint: Endpoint[Any, Any],
    name: str | None = None,
    as_work: Callable[[Any, Any], Streamed] = lambda body, ours: ours,
) -> Response:
    """`name` takes the place of the body's `model`."""
    service, given = service_of(request), await read_object(request)
    model = service.model(name or given.get("model"))
    fields, ignored = await off_loop(request, own_fields, given, endpoint.body)
    await read_logit_bias(fields, model)
    body, ours = await translate(request, endpoint.body, endpoint.to_request, fields)
    headers = report_ignored(request, ignored)
    work, names = as_work(body, ours), partial(field_name, body)
    writer = endpoint.writer(body, ours.id, model.name)
    assert isinstance(writer, GenerationWriter)
    if not body.get("stream"):
        events = await model.reply(work, names)
        return await write_reply(
            reply_size(events), partial(_whole, request, writer, events), headers
        )
    stream = await model.stream(work, names)
    chunks = _chunks(request, stream, writer)
    chunks = with_failure(request, chunks, openai_error_event)
    return EventStream(chunks, stream.aclose, service.settings.keep_alive_seconds, headers)


def _whole(request: Request, writer: GenerationWriter[Any, Any], events: Sequence[Event]) -> Json:
    result = writer.whole(without_scores(events))
    _finish(request, result)
    return writer.with_scores(result, events)


async def _chunks(
    request: Request, stream: ReplyStream, writer: GenerationWriter[Any, Any]
) -> AsyncGenerator[str]:
    started: set[int] = set()

    def text_of(events: Sequence[Event], has_scores: bool) -> str | None:
        if (chunk := writer.chunk(without_scores(events) if has_scores else events)) is None:
            return None
        _finish(request, chunk)
        for choice in chunk.choices:
            # Clients join every string in the deltas, so the role may come only once.
            if isinstance(choice, results.ChatChunkChoice) and choice.index in started:
                choice.delta.role = None
            started.add(choice.index)
        return sse(lazy_json(writer.with_scores(chunk, events) if has_scores else chunk).decode())

    async for events in stream:
        has_scores = any(isinstance(event, Logprobs | PromptLogprobs) for event in events)
        if text := await offload_if_large(reply_size(events), text_of, events, has_scores):
            yield text
    yield sse("[DONE]")


def _finish(request: Request, result: _Generated) -> None:
    """Log how a result or a chunk ends, and fit it for the wire."""
    for choice in result.choices:
        if choice.finish_reason is not None:
            note(request, id=result.id, finish=choice.finish_reason)
    if result.usage is not None and not service_of(request).shows_timings:
        result.usage.extra = None


async def pool(
    request: Request, endpoint: Endpoint[Any, None], given: Json, usually_truncates: bool = False
) -> Response:
    """Answers an endpoint that generates nothing. `given` is the parsed body."""
    model = service_of(request).model(given.get("model"))
    refuse_unsupported(given, _UNSUPPORTED_IN_POOLING)
    window = _take_window(given)
    rename(given, {"truncation": "truncate", "truncate_prompt_tokens": "truncate"})
    fields, ignored = await off_loop(request, split_known, given, endpoint.body.__annotations__)
    body, ours = await translate(request, endpoint.body, endpoint.to_request, fields)
    truncates = model.truncates(body.get("truncate"), is_usual=usually_truncates)
    ours = replace(ours, truncate=truncates, context_window=window)
    note(request, id=ours.id)
    events = await model.reply(ours, partial(_pooling_field_name, body))
    writer, headers = endpoint.writer(body, ours.id, model.name), report_ignored(request, ignored)
    return await write_reply(
        reply_size(events) + body_size(request), lambda: _by_input(writer.whole(events)), headers
    )


def _by_input(result: results.PooledResult) -> object:
    """The result, with its entries as a generator."""
    if not isinstance(result, results.Embeddings | results.EncodedTexts):
        return result
    return result.model_dump(exclude={"data"}) | {"data": (entry for entry in result.data)}


def _take_window(given: Json) -> int | None:
    """The token limit in vLLM's `truncate_prompt_tokens`, or None for the context window.

    The field is then set to True, so that the caller can rename it to `truncate`.
    """
    if (count := given.get("truncate_prompt_tokens")) is None:
        return None
    if type(count) is not int or (count < 1 and count != -1):
        raise BadRequestError.at("truncate_prompt_tokens", " must be -1 or a positive integer.")
    given["truncate_prompt_tokens"] = True
    return count if count > 0 else None


def _pooling_field_name(body: Json, path: FieldPath) -> FieldPath:
    return ("truncate_prompt_tokens",) if path == ("context_window",) else field_name(body, path)
