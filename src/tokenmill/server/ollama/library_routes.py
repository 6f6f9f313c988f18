"""Ollama's routes that change the library: pull, create with its uploads, copy and delete."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tokenmill.catalog import library
from tokenmill.contracts.errors import (
    BadRequestError,
    ConfigError,
    LibraryError,
    ModelLoadError,
    ModelNotFoundError,
)
from tokenmill.frontend.validation import validate
from tokenmill.server.bodies import (
    Json,
    json_response,
    off_loop,
    read_object,
    report_ignored,
    split_known,
)
from tokenmill.server.errors import ApiError, ollama_body
from tokenmill.server.event_stream import EventStream, with_failure
from tokenmill.server.middleware.request_log import note
from tokenmill.server.ollama import creation, uploads
from tokenmill.server.ollama.access import refusal_to_manage, require_manager
from tokenmill.server.ollama.from_events import ndjson_line
from tokenmill.server.ollama.leniency import in_lower_case
from tokenmill.server.ollama.schema import CopyBody, CreateBody, PullBody, ShowBody
from tokenmill.server.openapi import described
from tokenmill.server.registry.threads import in_own_thread
from tokenmill.server.service import service_of
from tokenmill.system.progress import OnProgress

router = APIRouter(prefix="/api", tags=["Ollama"])

_SECONDS_BETWEEN_REPORTS = 0.1


@router.post("/pull", **described(PullBody, Json))
async def ollama_pull(request: Request) -> Response:
    """Download a model into the library. If it is not served yet, this needs library rights."""
    body, ignored = await _read(request, PullBody)
    if (refusal := refusal_to_manage(request)) is None:
        pull = partial(library.pull, _name_in(body), hub_only=True)
        return await _answer(request, body, ignored, ["pulling manifest"], pull)
    # Many apps pull their model as they start, so anyone may pull one that is served already.
    service = service_of(request)
    try:
        model = service.model(body.get("model") or body.get("name"))
    except ApiError as unknown:
        if service.models.serves_library:
            raise refusal from None
        raise ApiError(404, f"{unknown} {refusal}", code=unknown.code) from None
    await model.describe()
    # One line is both a whole reply and a stream of one record.
    return Response(ndjson_line({"status": "success"}), media_type="application/json")


@router.post("/create", **described(CreateBody, Json))
async def ollama_create(request: Request) -> Response:
    """Create a model with its own settings, from another model or from uploaded files."""
    require_manager(request)
    body, ignored = await _read(request, CreateBody)
    name = _name_in(body)
    settings = await in_library_thread(partial(creation.settings_of, name, body))
    create = partial(creation.create, name, body, settings)
    return await _answer(request, body, ignored, ["writing manifest"], create, settings.notes)


@router.post("/copy", **described(CopyBody, Json))
async def ollama_copy(request: Request) -> Response:
    """Give a model of the library a second name. The two share their files."""
    require_manager(request)
    body, ignored = await _read(request, CopyBody)
    await _change(request, partial(library.copy, body["source"], body["destination"], exact=True))
    return json_response({}, report_ignored(request, ignored))


@router.delete("/delete", **described(ShowBody, Json))
async def ollama_delete(request: Request) -> Response:
    """Remove a model from the library, unless its files are another program's."""
    require_manager(request)
    body, ignored = await _read(request, ShowBody)
    await _change(request, partial(library.remove, _name_in(body), exact=True))
    return json_response({}, report_ignored(request, ignored))


@router.head("/blobs/{digest}", include_in_schema=False)
async def ollama_has_blob(request: Request, digest: str) -> Response:
    """Check whether a file has already been uploaded."""
    require_manager(request)
    return Response(status_code=200 if uploads.upload_path(digest).exists() else 404)


@router.post("/blobs/{digest}", status_code=201, **described(None, Json))
async def ollama_blob(request: Request, digest: str) -> Response:
    """Upload a file for `/api/create`. The body is the file, and `digest` its SHA-256."""
    require_manager(request)
    size = int(request.headers.get("content-length", 0))
    try:
        is_new = await uploads.receive(digest, request.stream(), size)
    except ClientDisconnect:
        note(request, finish="client_left")
        raise BadRequestError("The upload was cut short.") from None
    except OSError as error:
        raise _disk_fault(error) from error
    return Response("{}", 201 if is_new else 200, media_type="application/json")


async def _read(request: Request, kind: type) -> tuple[Any, list[str]]:
    def parse(given: Json) -> tuple[Any, list[str]]:
        fields, ignored = split_known(in_lower_case(given), kind.__annotations__)
        return validate(kind, fields), ignored

    return await off_loop(request, parse, await read_object(request))


def _name_in(body: ShowBody) -> str:
    if not (name := body.get("model") or body.get("name")):
        raise BadRequestError("model is needed.", "model")
    return name


async def _answer(
    request: Request,
    body: PullBody,
    ignored: Sequence[str],
    statuses: Sequence[str],
    work: Callable[[OnProgress], object],
    notes: Sequence[str] = (),
) -> Response:
    """Runs `work`. The reply is a stream of Ollama's progress records, or the last of them."""
    headers, progress = report_ignored(request, ignored), _Progress()
    change = asyncio.create_task(_change(request, partial(work, progress.report)))

    async def stop() -> None:
        progress.is_stopped = True
        change.cancel()
        await asyncio.gather(change, return_exceptions=True)

    async def lines() -> AsyncGenerator[str]:
        for status in (*notes, *statuses):
            yield ndjson_line({"status": status})
        is_done = False
        while not is_done:
            done, _ = await asyncio.wait([change], timeout=_SECONDS_BETWEEN_REPORTS)
            is_done = bool(done)
            for record in progress.take_news():
                yield ndjson_line(record)
        change.result()
        yield ndjson_line({"status": "success"})

    if body.get("stream") is False:
        try:
            await change
        finally:
            await stop()
        return json_response({"status": "success"} | ({"notes": notes} if notes else {}), headers)
    return EventStream(
        with_failure(request, lines(), lambda error: ndjson_line(ollama_body(error))),
        stop,
        service_of(request).settings.keep_alive_seconds,
        headers,
        keep_alive=ndjson_line({"status": statuses[-1]}),
        media_type="application/x-ndjson",
    )


class _Progress:
    """Carries the latest count of each file from a download's thread to the event loop."""

    def __init__(self) -> None:
        self.is_stopped = False
        self._counts: dict[str, tuple[int, int]] = {}
        self._reported: dict[str, tuple[int, int]] = {}

    def report(self, file: str, done: int, total: int) -> None:
        if self.is_stopped:
            raise ClientDisconnect
        self._counts[file] = done, total

    def take_news(self) -> list[Json]:
        before, self._reported = self._reported, self._counts.copy()
        return [
            {
                "status": f"pulling {file}",
                # Clients keep one bar for each digest.
                "digest": f"sha256:{hashlib.sha256(file.encode()).hexdigest()}",
                "total": total,
                "completed": done,
            }
            for file, (done, total) in self._reported.items()
            if before.get(file) != (done, total)
        ]


async def _change(request: Request, work: Callable[[], object]) -> None:
    await in_library_thread(work)
    await service_of(request).models.rescan()


async def in_library_thread(work: Callable[[], Any]) -> Any:
    """Whoever may change the library may also read why that failed."""
    try:
        return await in_own_thread(work)
    except ModelNotFoundError as error:
        raise ApiError(404, str(error), code="model_not_found") from error
    except (LibraryError, ModelLoadError, ConfigError) as error:
        raise ApiError(400, str(error), code=error.code) from error
    except OSError as error:
        raise _disk_fault(error) from error


def _disk_fault(error: OSError) -> ApiError:
    return ApiError(500, f"The library cannot be changed: {error.strerror or error}.")
