"""Loading, unloading, adding, replacing and removing models. `guards` asks for the admin key."""

import asyncio
import re
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeVar

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from typing_extensions import TypedDict

from tokenmill.catalog.document import document_of
from tokenmill.catalog.reading import entry_of, model_file_of
from tokenmill.catalog.schema import CLUSTER_KEYS, SERVER_KEYS, ModelEntry
from tokenmill.contracts.errors import BadRequestError, ConfigError
from tokenmill.frontend.validation import validate
from tokenmill.server.bodies import Json, json_response, read_object
from tokenmill.server.errors import ApiError, as_api_error, openai_body
from tokenmill.server.openapi import described
from tokenmill.server.registry.base import ModelRegistry
from tokenmill.server.registry.status import ModelStatus
from tokenmill.server.service import service_of

router = APIRouter(prefix="/admin", tags=["Administration"])

Result = TypeVar("Result")

# The event loop holds its tasks only weakly.
_changes: set[asyncio.Task[Any]] = set()


class NamedModel(TypedDict, total=False):
    model: str | None


class FileText(TypedDict):
    text: str


@router.post("/load", **described(NamedModel, ModelStatus))
async def load(request: Request) -> Response:
    """Load a model, and answer when it is ready."""
    model = service_of(request).model((await read_object(request)).get("model"))
    await model.call("load")
    return await _status_of(request, model.served_name.entry.name)


@router.post("/unload", **described(NamedModel, ModelStatus))
async def unload(request: Request) -> Response:
    """Unload a model, and answer when its requests have finished and its memory is free."""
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
    """Add or replace the models of a model file, which is sent as `text`.

    The reply's `unused` lists the file's settings that have no effect here. Every model is tried.
    If any fails, the reply is an error that also has the usual fields.
    """
    models = service_of(request).models
    text = validate(FileText, await read_object(request))["text"]
    ineffective_keys = CLUSTER_KEYS if models.has_idle_times else SERVER_KEYS
    try:
        file, unused = model_file_of(document_of(text, Path("The file")), ineffective_keys)
    except ConfigError as error:
        raise BadRequestError(str(error), "text") from None
    errors = await _to_its_end(_put_each(models, file.models))
    failed = {name: fault.admin_message or str(fault) for name, fault in errors.items()}
    deployed = [entry.name for entry in file.models if entry.name not in failed]
    outcome = {"models": deployed, "failed": failed, "unused": unused}
    if not errors:
        return json_response(outcome)
    first = next(iter(errors.values()))
    joined = ApiError(first.status, "\n".join(failed.values()), param=first.param, code=first.code)
    return JSONResponse(openai_body(joined) | outcome, first.status, first.headers)


@router.get("/logs/{name:path}", **described(None, Json))
async def logs(request: Request, name: str) -> Response:
    """Return the last `lines` of the log of each replica of a cluster's model, as `text`."""
    models, lines = service_of(request).models, request.query_params.get("lines", "100")
    if not re.fullmatch(r"[1-9][0-9]{0,5}", lines):
        raise BadRequestError("lines must be from 1 to 999999.", "lines")
    return json_response({"text": await models.logs(models.find(name).entry.name, int(lines))})


@router.delete("/models/{name:path}", **described(None, Json))
async def remove_model(request: Request, name: str) -> Response:
    """Remove a model, after its running requests have finished."""
    models = service_of(request).models
    if (own_name := models.find(name).entry.name) != name:
        raise BadRequestError(f"A model can be removed only by its exact name, {own_name}.")
    await _to_its_end(models.remove(name))
    return json_response({"name": name, "deleted": True})


async def _put_each(models: ModelRegistry, entries: Sequence[ModelEntry]) -> dict[str, ApiError]:
    errors = {}
    for entry in entries:
        try:
            await models.put(entry)
        except Exception as error:
            errors[entry.name] = as_api_error(error)
    return errors


async def _to_its_end(change: Coroutine[Any, Any, Result]) -> Result:
    """A request is cancelled when its client leaves, which must not leave a change half done."""
    task = asyncio.create_task(change)
    _changes.add(task)
    task.add_done_callback(_changes.discard)
    return await asyncio.shield(task)


async def _status_of(request: Request, name: str) -> Response:
    status = await service_of(request).models.status()
    return json_response(next((one for one in status.models if one.name == name), {"name": name}))
