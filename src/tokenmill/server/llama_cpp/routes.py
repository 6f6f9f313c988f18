"""Completions, filling in the middle, templates, embeddings, reranking and properties."""

import contextlib
from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.openai import results
from tokenmill.api.openai import to_request as from_openai
from tokenmill.api.openai.endpoints import CHAT, EMBEDDINGS, RERANK
from tokenmill.frontend.events import Logprobs, Vectors
from tokenmill.frontend.request import Completions
from tokenmill.frontend.validation import validate
from tokenmill.server.bodies import (
    Json,
    body_size,
    json_response,
    off_loop,
    read_object,
    report_ignored,
    split_known,
)
from tokenmill.server.errors import llama_cpp_body
from tokenmill.server.event_stream import EventStream, sse, with_failure
from tokenmill.server.foreign_fields import own_fields, rename
from tokenmill.server.llama_cpp import schema
from tokenmill.server.llama_cpp.from_events import CompletionWriter, embeddings_of
from tokenmill.server.llama_cpp.to_request import (
    OWN_NAMES,
    field_name,
    infill_input,
    known_fields,
    prompts_of,
    to_request,
    unknown_samplers,
)
from tokenmill.server.logit_bias import read_logit_bias
from tokenmill.server.middleware.request_log import note
from tokenmill.server.openai import routes as openai_routes
from tokenmill.server.openapi import described
from tokenmill.server.registry.jobs import Render, Tokenize
from tokenmill.server.replies import lazy_json, reply_size, write_reply
from tokenmill.server.service import ReplyStream, ServedModel, service_of
from tokenmill.system.offload import offload_if_large

router = APIRouter(tags=["llama.cpp"])

_generating = partial(described, result=schema.LlamaCppCompletion, streams=True)


@router.post("/completion", **_generating(schema.LlamaCppCompletionBody))
async def complete(request: Request) -> Response:
    """Continue a prompt, or each of several prompts."""
    model, body, ignored = await _read(request, schema.LlamaCppCompletionBody)
    prompts = await off_loop(request, prompts_of, body)
    if len(prompts) == 1 and isinstance(prompts[0], str):
        writer = CompletionWriter(body, model.name, prompts)
        return await _answer(request, model, body, Completions([prompts[0]]), writer, ignored)
    names = partial(field_name, body)
    tokens = []
    for prompt in prompts:
        tokenized = await model.call(Tokenize(prompt, is_prompt=True), names)
        tokens.append(tokenized.ids)
        if len(tokenized.ids) > tokenized.context_window:
            break  # This prompt will be refused, so the rest need not be tokenized.
    writer = CompletionWriter(body, model.name, prompts, list(map(len, tokens)))
    return await _answer(request, model, body, Completions(tokens), writer, ignored)


@router.post("/infill", **_generating(schema.InfillBody))
async def infill(request: Request) -> Response:
    """Write the code between a prefix and a suffix."""
    model, body, ignored = await _read(request, schema.InfillBody)
    writer = CompletionWriter(body, model.name, [body.get("prompt") or ""])
    return await _answer(request, model, body, infill_input(body), writer, ignored)


@router.post("/apply-template", **described(CHAT.body, schema.AppliedTemplate))
async def apply_template(request: Request) -> Response:
    """Return the prompt that a chat completion would use, which /completion can continue."""
    given = await read_object(request)
    model = service_of(request).model(given.get("model"))
    given.pop("logit_bias", None)  # It has no part in the prompt, whichever form it has.
    fields, ignored = await off_loop(request, own_fields, given, CHAT.body)
    body, ours = await openai_routes.translate(request, CHAT.body, CHAT.to_request, fields)
    prompt = await model.call(Render(ours.input), partial(from_openai.field_name, body))
    headers = report_ignored(request, ignored)
    return await write_reply(len(prompt), lambda: schema.AppliedTemplate(prompt=prompt), headers)


@router.post(
    "/embedding", **described(schema.LlamaCppEmbeddingBody, list[schema.LlamaCppEmbedding])
)
async def embed(request: Request) -> Response:
    """Return an embedding for each text."""
    return await _embed(request, await read_object(request))


@router.post("/embeddings", include_in_schema=False)
async def embed_either_form(request: Request) -> Response:
    """Answer like /embedding, or like /v1/embeddings if the body has OpenAI's `input`."""
    given = await read_object(request)
    if "input" in given:
        return await openai_routes.pool(request, EMBEDDINGS, given)
    return await _embed(request, given)


@router.post("/reranking", include_in_schema=False)
@router.post("/v1/reranking", include_in_schema=False)
@router.post("/rerank", **described(RERANK.body, results.Ranking))
async def rerank_either_form(request: Request) -> Response:
    """Rerank like /v1/rerank. With `texts` in place of `documents`, return a list of scores."""
    given = await read_object(request)
    if "texts" not in given:
        return await openai_routes.pool(request, RERANK, given, usually_truncates=True)
    model = service_of(request).model(given.get("model"))
    fields, ignored = await off_loop(
        request, split_known, given, schema.TextsRerankBody.__annotations__
    )
    body: Any = await off_loop(request, validate, schema.TextsRerankBody, fields)
    body["documents"] = texts = body["texts"]
    body["truncate"] = model.truncates(body.get("truncate"), is_usual=False)
    ours = RERANK.to_request(body)
    events = await model.reply(
        ours, lambda path: ("texts", *path[1:]) if path[0] == "documents" else path
    )
    ranked = [
        {"index": one.index, "score": one.relevance_score}
        | ({"text": texts[one.index]} if body.get("return_text") else {})
        for one in RERANK.writer(body, ours.id, model.name).whole(events).results
    ]
    return await write_reply(body_size(request), lambda: ranked, report_ignored(request, ignored))


@router.get("/props", **described(None, schema.Props))
async def props(request: Request, model: str | None = None) -> Response:
    """Return a model's context window, chat template and defaults. This may download it."""
    served = service_of(request).model(model)
    facts, defaults = await served.describe(), served.served_name.entry.defaults
    their_names = {own: name for name, own in OWN_NAMES.items()}
    params = {their_names.get(name, name): value for name, value in defaults.items()}
    result = schema.Props(
        default_generation_settings=schema.GenerationSettings(
            n_ctx=facts.context_window, params=params
        ),
        total_slots=facts.batch_size,
        model_alias=served.name,
        model_path=served.name,
        modalities=schema.Modalities(vision=facts.takes_images),
        chat_template=facts.chat_template or "",
        bos_token=facts.named_tokens.get("bos_token", ""),
        eos_token=facts.named_tokens.get("eos_token", ""),
        build_info=f"tokenmill {version('tokenmill')}",
    )
    return json_response(result)


async def _embed(request: Request, given: Json) -> Response:
    model = service_of(request).model(given.get("model"))
    field = "input" if "input" in given else "content"
    rename(given, {"input": "content"})
    fields, ignored = await off_loop(
        request, split_known, given, schema.LlamaCppEmbeddingBody.__annotations__
    )
    body, ours = await openai_routes.translate(
        request,
        schema.LlamaCppEmbeddingBody,
        lambda body: from_openai.embed_request({"input": body["content"]}),
        fields,
    )
    ours = replace(ours, truncate=model.truncates(None, is_usual=False), raw_vectors=True)
    note(request, id=ours.id)
    events = await model.reply(
        ours, lambda path: (field, *path[1:]) if path[0] == "input" else path
    )
    (vectors,) = (event for event in events if isinstance(event, Vectors))
    norm = 2 if body.get("embd_normalize") is None else body["embd_normalize"]
    headers = report_ignored(request, ignored)
    return await write_reply(reply_size(events), partial(embeddings_of, vectors, norm), headers)


async def _read(request: Request, kind: type) -> tuple[ServedModel, Any, list[str]]:
    given = await read_object(request)
    model = service_of(request).model(given.get("model"))
    fields, ignored = await off_loop(request, known_fields, given, kind)
    await read_logit_bias(fields, model)
    body: Any = await off_loop(request, validate, kind, fields)
    return model, body, ignored + await off_loop(request, unknown_samplers, body)


async def _answer(
    request: Request,
    model: ServedModel,
    body: Any,
    given: Completions,
    writer: CompletionWriter,
    ignored: list[str],
) -> Response:
    ours, headers = to_request(body, given), report_ignored(request, ignored)
    echoed = await off_loop(request, writer.echoed_size)
    note(request, id=ours.id)
    streams = bool(body.get("stream"))
    # `n_indent` has to see the text as it comes, to end the request early.
    is_whole = not streams and not body.get("n_indent")
    stream = await model.stream(ours, partial(field_name, body), not streams, is_whole)
    pieces = _pieces(request, stream, writer)
    if streams:
        chunks = with_failure(
            request, _chunks(pieces, writer, echoed), lambda error: _event(llama_cpp_body(error))
        )
        keep_alive = service_of(request).settings.keep_alive_seconds
        return EventStream(chunks, stream.aclose, keep_alive, headers)
    async with contextlib.aclosing(stream):
        async for _ in pieces:
            pass
    choices, is_alone = writer.results(), len(given.prompts) * ours.n == 1
    size = echoed + reply_size([Logprobs(0, writer.tokens)])
    return await write_reply(size, lambda: next(choices) if is_alone else choices, headers)


async def _pieces(
    request: Request, stream: ReplyStream, writer: CompletionWriter
) -> AsyncGenerator[Json]:
    async for events in stream:
        for piece in writer.add(events):
            yield piece
        if writer.is_cut_short:
            stats = writer.final_stats()
            service_of(request).count(
                prompt_tokens=stats.prompt_tokens, completion_tokens=stats.completion_tokens
            )
            return


async def _chunks(
    pieces: AsyncGenerator[Json], writer: CompletionWriter, echoed: int
) -> AsyncGenerator[str]:
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            yield _event(piece)
    for result in writer.results():
        yield await offload_if_large(echoed, _event, result)


def _event(content: Mapping[str, Any]) -> str:
    return sse(lazy_json(content, is_ascii=True).decode())
