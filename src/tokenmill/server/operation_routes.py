"""Health, status, metrics and MLC LLM's debugging routes."""

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from typing_extensions import TypedDict

from tokenmill.frontend.validation import validate
from tokenmill.server.bodies import Json, json_response, read_object
from tokenmill.server.errors import shutting_down
from tokenmill.server.openapi import described
from tokenmill.server.prometheus import exposition
from tokenmill.server.registry.jobs import Trace
from tokenmill.server.registry.status import Status
from tokenmill.server.service import service_of

router = APIRouter(tags=["Monitoring"])
tracing_router = APIRouter(tags=["MLC LLM"])
debug_router = APIRouter(tags=["MLC LLM"])


class DebugRequest(TypedDict, total=False):
    model: str | None


class TraceRequest(DebugRequest, total=False):
    request_id: str | None


@router.get("/-/healthz", include_in_schema=False)
@router.get("/health", **described(None, Json))
async def health(request: Request) -> Response:
    """Answer 200 while the server can take requests, and 503 otherwise."""
    service = service_of(request)
    if service.load.is_draining:
        raise shutting_down()
    service.models.check()
    service.models.check_loadable()
    return json_response({"status": "ok"})


@router.get("/status", **described(None, Status))
async def status(request: Request) -> Response:
    """Return each model's state and counters, and the memory in use."""
    return json_response(await service_of(request).models.status())


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Return metrics in Prometheus's text format."""
    service = service_of(request)
    text = exposition(await service.models.metrics(), await service.models.status(), service.load)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@tracing_router.post("/debug/dump_event_trace", **described(TraceRequest, list[Json]))
async def dump_event_trace(request: Request) -> Response:
    """Return the events of one recent request, or of all, in Chrome's trace format."""
    options = validate(TraceRequest, await _optional_body(request))
    model = service_of(request).model(options.get("model"))
    return json_response(await model.call(Trace(options.get("request_id"))))


@debug_router.post("/debug/dump_engine_metrics", **described(DebugRequest, Json))
async def dump_engine_metrics(request: Request) -> Response:
    """Return the metrics of a model's engine as JSON."""
    model = service_of(request).model((await _optional_body(request)).get("model"))
    return json_response((await model.call("metrics")).metrics)


@debug_router.post("/debug/reset_engine", **described(DebugRequest, Json))
async def reset_engine(request: Request) -> Response:
    """Abort every request, empty the prefix cache and zero the metrics."""
    await service_of(request).model((await _optional_body(request)).get("model")).call("reset")
    return json_response({})


async def _optional_body(request: Request) -> Json:
    return await read_object(request) if await request.body() else {}
