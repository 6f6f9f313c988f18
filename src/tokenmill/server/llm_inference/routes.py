"""Predicting with the models of an application."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from functools import partial

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.openai.endpoints import CHAT
from tokenmill.catalog.schema import ModelEntry
from tokenmill.contracts.errors import BadRequestError, FieldNames
from tokenmill.frontend.events import Event, Text
from tokenmill.frontend.request import PoolingRequest
from tokenmill.frontend.validation import validate
from tokenmill.server.bodies import Json, json_response, off_loop, read_object, report_ignored
from tokenmill.server.errors import ApiError
from tokenmill.server.event_stream import EventStream
from tokenmill.server.foreign_fields import own_fields, refuse_unsupported
from tokenmill.server.llm_inference.from_events import results_of
from tokenmill.server.llm_inference.schema import PredictBody, PredictionResult
from tokenmill.server.llm_inference.to_request import POOLING_USES, field_name, to_requests
from tokenmill.server.openai.routes import generate
from tokenmill.server.openapi import described
from tokenmill.server.registry.jobs import Streamed
from tokenmill.server.replies import reply_size, write_reply
from tokenmill.server.service import ReplyStream, ServedModel, service_of

router = APIRouter(prefix="/api/v1/{app}", tags=["llm-inference"])

# A result has no place for these.
_UNSUPPORTED: dict[str, object] = {"n": 1, "logprobs": 0, "prompt_logprobs": None, "suffix": ""}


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
    """List the models of an application."""
    return json_response([id_of(entry) for entry in entries_in(request, app)])


@router.get("/{model:path}/metadata", **described(None, Json))
async def metadata(request: Request, app: str, model: str) -> Response:
    """Return a model's id, task, description and sampling settings."""
    entry = _find(request, app, model).served_name.entry
    usual = {"model_conf": {"model_id": id_of(entry)}}
    return json_response({"metadata": entry.predict.metadata or usual})


@router.post("/{model:path}/run/predict", **described(PredictBody, list[PredictionResult]))
async def predict(request: Request, app: str, model: str) -> Response:
    """Return a result for each prompt."""
    served = _find(request, app, model)
    requests, names, headers = await _read_requests(request, served)

    async def timed(ours: Streamed) -> tuple[list[Event], float]:
        start = time.monotonic()
        return await served.reply(ours, names), time.monotonic() - start

    tasks = [asyncio.ensure_future(timed(ours)) for ours in requests]
    try:
        replies = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    size = sum(reply_size(events) for events, _ in replies)
    return await write_reply(size, partial(results_of, replies), headers)


@router.post("/{model:path}/run/stream", **described(PredictBody, str))
async def stream_text(request: Request, app: str, model: str) -> Response:
    """Stream the reply to one prompt as plain text. A failure breaks the connection."""
    served = _find(request, app, model)
    (ours, *others), names, headers = await _read_requests(request, served)
    if others or isinstance(ours, PoolingRequest):
        raise BadRequestError(
            "A stream needs one prompt and a model that generates text.", "prompt"
        )
    stream = await served.stream(ours, names, waits_for_start=True)
    seconds = service_of(request).settings.keep_alive_seconds
    return EventStream(_texts(stream), stream.aclose, seconds, headers, "", "text/plain")


@router.post("/{model:path}/chat/completions", include_in_schema=False)
async def application_chat(request: Request, app: str, model: str) -> Response:
    """Answer like /v1/chat/completions, with the model in the path."""
    return await generate(request, CHAT, _find(request, app, model).name)


def _find(request: Request, app: str, wanted: str) -> ServedModel:
    service, decoded = service_of(request), wanted.replace("--", "/")
    for name in (wanted, f"{app}/{wanted}", decoded, f"{app}/{decoded}"):
        served_name = service.models.served_names.get(name)
        if served_name is not None and served_name.entry.predict.app == app:
            return service.model(served_name.adapter or served_name.entry.name)
    for entry in entries_in(request, app):  # An id may hold both "/" and "--".
        if encoded_id_of(entry) == wanted:
            return service.model(entry.name)
    message = f"The application {app[:200]!r} has no model {wanted[:200]!r}."
    raise ApiError(404, message, code="model_not_found")


async def _read_requests(
    request: Request, model: ServedModel
) -> tuple[Sequence[Streamed], FieldNames, dict[str, str]]:
    """Our requests, the names for their errors, and the headers of the response."""
    given = await read_object(request)
    refuse_unsupported(given, _UNSUPPORTED)
    fields, ignored = await off_loop(request, own_fields, given, PredictBody)
    body = await off_loop(request, validate, PredictBody, fields)
    use = (await model.describe()).use
    if use in POOLING_USES:
        ignored += [name for name in fields if name != "prompt"]
    requests = await off_loop(request, to_requests, body, model.served_name.entry.predict, use)
    return requests, partial(field_name, body), report_ignored(request, ignored)


async def _texts(stream: ReplyStream) -> AsyncGenerator[str]:
    async for events in stream:
        yield "".join(event.text for event in events if isinstance(event, Text))
