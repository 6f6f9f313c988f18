"""Loading, unloading, adding, replacing and removing models. `guards` asks for the admin key."""

import re
from pathlib import Path

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response
from typing_extensions import TypedDict

from tokenmill.catalog.document import document_of
from tokenmill.catalog.reading import entry_of, model_file_of
from tokenmill.catalog.schema import CLUSTER_KEYS, SERVER_KEYS
from tokenmill.contracts.errors import BadRequestError, ConfigError
from tokenmill.frontend.validation import validate
from tokenmill.server.bodies import Json, json_response, read_object
from tokenmill.server.openapi import described
from tokenmill.server.registry.status import ModelStatus
from tokenmill.server.service import service_of

router = APIRouter(prefix="/admin")


class NamedModel(TypedDict, total=False):
    model: str | None


class FileText(TypedDict):
    text: str


@router.post("/load", **described(NamedModel, ModelStatus))
async def load(request: Request) -> Response:
    """Answers when the model is ready."""
    model = service_of(request).model((await read_object(request)).get("model"))
    await model.call("load")
    return await _status_of(request, model.served_name.entry.name)


@router.post("/unload", **described(NamedModel, ModelStatus))
async def unload(request: Request) -> Response:
    """Answers when the model's requests have finished and its memory is free."""
    models = service_of(request).models
    name = models.find((await read_object(request)).get("model")).entry.name
    await models.unload(name)
    return await _status_of(request, name)


@router.put("/models/{name:path}", **described(None, ModelStatus))
async def put_model(request: Request, name: str) -> Response:
    """Add or replace a model. The body is an entry of a model file."""
    fields = await read_object(request)
    if fields.setdefault("name", name) != name or not name:
        raise BadRequestError("name must be the one in the path.", "name")
    await service_of(request).models.put(entry_of(fields))
    return await _status_of(request, name)


@router.post("/deploy", **described(FileText, Json))
async def deploy_file(request: Request) -> Response:
    """Add or replace the models of a file's `text`. `unused` has its settings without effect."""
    models = service_of(request).models
    text = validate(FileText, await read_object(request))["text"]
    ineffective_keys = CLUSTER_KEYS if models.has_idle_times else SERVER_KEYS
    try:
        file, unused = model_file_of(document_of(text, Path("The file")), ineffective_keys)
    except ConfigError as error:
        raise BadRequestError(str(error), "text") from None
    for entry in file.models:
        await models.put(entry)
    return json_response({"models": [entry.name for entry in file.models], "unused": unused})


@router.get("/logs/{name:path}", **described(None, Json))
async def logs(request: Request, name: str) -> Response:
    """The last `lines` of each replica, as `text`."""
    models, lines = service_of(request).models, request.query_params.get("lines", "100")
    if not re.fullmatch(r"[1-9][0-9]{0,5}", lines):
        raise BadRequestError("lines must be from 1 to 999999.", "lines")
    return json_response({"text": await models.logs(models.find(name).entry.name, int(lines))})


@router.delete("/models/{name:path}", **described(None, Json))
async def remove_model(request: Request, name: str) -> Response:
    """Its running requests finish first."""
    models = service_of(request).models
    if (own_name := models.find(name).entry.name) != name:
        raise BadRequestError(f"Give the model's own name, {own_name}.")
    await models.remove(name)
    return json_response({"name": name, "deleted": True})


async def _status_of(request: Request, name: str) -> Response:
    status = await service_of(request).models.status()
    return json_response(next((one for one in status.models if one.name == name), {"name": name}))
