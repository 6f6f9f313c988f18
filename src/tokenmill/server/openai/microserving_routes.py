"""MLC LLM's routes for disaggregated serving. They exist only with --kv-transfer-address."""

from dataclasses import replace
from functools import partial

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.openai.endpoints import COMPLETIONS
from tokenmill.api.openai.results import Completion
from tokenmill.api.openai.to_request import completion_request, field_name
from tokenmill.contracts.errors import FieldPath
from tokenmill.frontend.request import Request as OurRequest
from tokenmill.kv_transfer.microserving import PrepRecv, RemoteSend, StartGenerate
from tokenmill.server.bodies import Json, json_response, read_object, report_ignored
from tokenmill.server.foreign_fields import own_fields
from tokenmill.server.openai.routes import generate, translate
from tokenmill.server.openai.schema import (
    PrepRecvBody,
    PrepRecvReply,
    RemoteSendBody,
    StartGenerateBody,
)
from tokenmill.server.openapi import described
from tokenmill.server.service import service_of

router = APIRouter(prefix="/microserving", tags=["MLC LLM"])


@router.post("/prep_recv", **described(PrepRecvBody, PrepRecvReply))
async def prep_recv(request: Request) -> Response:
    """On a decode server, reserve KV cache for `prompt[:end]`."""
    given = await read_object(request)
    model = service_of(request).model(given.get("model"))
    fields, ignored = own_fields(given, PrepRecvBody)
    body, ours = await translate(request, PrepRecvBody, completion_request, fields)
    step = PrepRecv(ours, body.get("user"), body["end"])
    order = await model.call(step, partial(field_name, body))
    reply = PrepRecvReply(kv_append_metadata=order.ticket, prefix_matched_length=order.begin)
    return json_response(reply, report_ignored(request, ignored))


@router.post("/remote_send", **described(RemoteSendBody, Json))
async def remote_send(request: Request) -> Response:
    """On a prefill server, compute the prompt's KV cache and send it to `kv_addr_info`."""
    given = await read_object(request)
    model = service_of(request).model(given.get("model"))
    fields, ignored = own_fields(given, RemoteSendBody)
    body, ours = await translate(request, RemoteSendBody, _prompt_alone, fields)
    step = RemoteSend(body["kv_addr_info"], body["begin"], body["end"], ours)
    await model.call(step, _remote_send_field)
    return json_response({}, report_ignored(request, ignored))


@router.post("/start_generate", **described(StartGenerateBody, Completion, streams=True))
async def start_generate(request: Request) -> Response:
    """On the decode server, compute the rest of the prompt, and answer like /v1/completions."""
    return await generate(
        request,
        replace(COMPLETIONS, body=StartGenerateBody),
        as_work=lambda body, ours: StartGenerate(ours, body.get("user"), body["begin"]),
    )


def _prompt_alone(body: RemoteSendBody) -> OurRequest | None:
    return completion_request({"prompt": body["prompt"]}) if "prompt" in body else None


def _remote_send_field(path: FieldPath) -> FieldPath:
    return ("kv_addr_info",) if path == ("ticket",) else field_name({}, path)
