"""Predicting with the models of an application."""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from typing_extensions import Required, TypedDict

from tokenmill.api.options import ChatRequest, CompletionOptions
from tokenmill.api.results import ChatChunkChoice
from tokenmill.api.validation import validate
from tokenmill.catalog.schema import ModelEntry
from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.bodies import Json, json_response, read_object, report_ignored
from tokenmill.server.chunks import ChunkStream
from tokenmill.server.dialect import refuse_unsupported, to_arguments
from tokenmill.server.errors import ApiError
from tokenmill.server.event_stream import EventStream
from tokenmill.server.generation_routes import generate
from tokenmill.server.llm_inference.prompts import Prompt, job_of, text_of
from tokenmill.server.llm_inference.results import PredictionResult, results_of
from tokenmill.server.models.jobs import GENERATION_REQUESTS, Operation
from tokenmill.server.openapi import described
from tokenmill.server.service import ServedModel, service_of

router = APIRouter(prefix="/api/v1/{app}")

_MOST_PROMPTS = 256
# A result has no place for these.
_UNSUPPORTED: dict[str, object] = {"n": 1, "logprobs": 0, "prompt_logprobs": None}


class PromptsField(TypedDict):
    prompt: Required[
        Prompt | Annotated[list[Prompt], Field(min_length=1, max_length=_MOST_PROMPTS)]
    ]


class PredictRequest(PromptsField, CompletionOptions, total=False):
    pass


def id_of(entry: ModelEntry) -> str:
    """Where two applications have one model, the second's name starts with its own."""
    return entry.name.removeprefix(f"{entry.predict.app}/")


def encoded_id_of(entry: ModelEntry) -> str:
    return id_of(entry).replace("/", "--")


def path_of(entry: ModelEntry) -> str:
    return f"/api/v1/{entry.predict.app}/{encoded_id_of(entry)}"


def entries_in(request: Request, app: str) -> list[ModelEntry]:
    entries = service_of(request).models.entries.values()
    return [entry for entry in entries if entry.predict.app == app]


@router.get("/models", **described(None, list[str]))
async def application_models(request: Request, app: str) -> Response:
    return json_response([id_of(entry) for entry in entries_in(request, app)])


@router.get("/{model:path}/metadata", **described(None, Json))
async def metadata(request: Request, app: str, model: str) -> Response:
    entry = _find(request, app, model).offer.entry
    usual = {"model_conf": {"model_id": id_of(entry)}}
    return json_response({"metadata": entry.predict.metadata or usual})


@router.post("/{model:path}/run/predict", **described(PredictRequest, list[PredictionResult]))
async def predict(request: Request, app: str, model: str) -> Response:
    """A result for each prompt."""
    served = _find(request, app, model)
    jobs, headers = await _read_jobs(request, served)

    async def timed(operation: Operation, arguments: Json) -> tuple[Any, float]:
        start = time.monotonic()
        return await served.call(operation, arguments), time.monotonic() - start

    tasks = [asyncio.ensure_future(timed(*job)) for job in jobs]
    try:
        results = results_of(await asyncio.gather(*tasks))
    finally:
        for task in tasks:
            task.cancel()
    return json_response([result.model_dump() for result in results], headers)


@router.post("/{model:path}/run/stream", **described(PredictRequest, str))
async def stream_text(request: Request, app: str, model: str) -> Response:
    """Plain text, without framing. A failure breaks the connection."""
    served = _find(request, app, model)
    (job, *others), headers = await _read_jobs(request, served)
    if others or job[0] not in GENERATION_REQUESTS:
        raise BadRequestError("A stream takes one prompt, for a model that writes.", "prompt")
    stream = await served.stream(*job, is_patient=True)
    seconds = service_of(request).settings.keep_alive_seconds
    return EventStream(_texts(stream), stream.aclose, seconds, headers, "", "text/plain")


@router.post("/{model:path}/chat/completions", include_in_schema=False)
async def application_chat(request: Request, app: str, model: str) -> Response:
    return await generate(request, ChatRequest, "chat", _find(request, app, model).name)


def _find(request: Request, app: str, wanted: str) -> ServedModel:
    service, decoded = service_of(request), wanted.replace("--", "/")
    for name in (wanted, f"{app}/{wanted}", decoded, f"{app}/{decoded}"):
        offer = service.models.offers.get(name)
        if offer is not None and offer.entry.predict.app == app:
            return service.model(offer.adapter or offer.entry.name)
    for entry in entries_in(request, app):  # An id may hold both "/" and "--".
        if encoded_id_of(entry) == wanted:
            return service.model(entry.name)
    message = f"The application {app[:200]!r} has no model {wanted[:200]!r}."
    raise ApiError(404, message, code="model_not_found")


async def _read_jobs(
    request: Request, model: ServedModel
) -> tuple[list[tuple[Operation, Json]], dict[str, str]]:
    body = await read_object(request)
    refuse_unsupported(body, _UNSUPPORTED)
    given = validate(PromptsField, {"prompt": body.pop("prompt", None)})["prompt"]
    prompts = given if isinstance(given, list) else [given]
    sampling, ignored = to_arguments(body, CompletionOptions)
    if not sampling.get("echo"):
        sampling.pop("echo", None)
    use = (await model.describe()).use
    if use in ("embed", "classify", "rerank"):
        sampling, ignored = {}, [*ignored, *sampling]
    if use == "answer" and len(prompts) == 2:
        prompts = ["\n".join(map(text_of, prompts))]  # A context and its question.
    jobs = [job_of(prompt, model.offer.entry.predict, use) for prompt in prompts]
    return [(kind, sampling | own) for kind, own in jobs], report_ignored(request, ignored)


async def _texts(stream: ChunkStream[Any]) -> AsyncGenerator[str]:
    async for chunk in stream:
        for choice in chunk.choices:
            yield choice.delta.content if isinstance(choice, ChatChunkChoice) else choice.text
