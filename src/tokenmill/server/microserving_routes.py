"""MLC LLM's routes for disaggregated serving. They exist only with --kv-transfer-address."""

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.kv_transfer.microserving import (
    PrepRecvRequest,
    PrepRecvResponse,
    RemoteSendRequest,
    StartGenerateRequest,
)
from tokenmill.api.results import Completion
from tokenmill.server.bodies import Json, json_response, read_object, report_ignored
from tokenmill.server.dialect import to_arguments
from tokenmill.server.generation_routes import generate
from tokenmill.server.models.jobs import Operation
from tokenmill.server.openapi import described
from tokenmill.server.service import service_of

router = APIRouter(prefix="/microserving")


@router.post("/prep_recv", **described(PrepRecvRequest, PrepRecvResponse))
async def prep_recv(request: Request) -> Response:
    """On a decoder: reserve KV cache for `prompt[:end]`."""
    return await _call(request, PrepRecvRequest, "prep_recv")


@router.post("/remote_send", **described(RemoteSendRequest, Json))
async def remote_send(request: Request) -> Response:
    """On a prefill worker: compute that, and send it to the decoder which gave `kv_addr_info`."""
    return await _call(request, RemoteSendRequest, "remote_send")


@router.post("/start_generate", **described(StartGenerateRequest, Completion, streams=True))
async def start_generate(request: Request) -> Response:
    """On the decoder: compute the rest of the prompt, and answer as /v1/completions does."""
    return await generate(request, StartGenerateRequest, "start_generate")


async def _call(request: Request, kind: type, operation: Operation) -> Response:
    service, body = service_of(request), await read_object(request)
    model = service.model(body.get("model"))
    arguments, ignored = to_arguments(body, kind)
    arguments = service.salted(arguments) | {"model": model.offer.adapter}
    result = await model.call(operation, {"body": arguments})
    return json_response(result, report_ignored(request, ignored))
