"""Starting, listing, updating and stopping applications. `guards` asks for the admin key."""

import hashlib
from typing import Any, TypeVar

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.catalog.mistakes import parse
from tokenmill.catalog.reading import entry_of
from tokenmill.catalog.schema import ModelEntry
from tokenmill.catalog.sections import Amount, Positive, Section, Text
from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.bodies import Json, json_response, read_value
from tokenmill.server.llm_inference.routes import (
    encoded_id_of,
    entries_in,
    id_of,
    path_of,
)
from tokenmill.server.registry.status import State
from tokenmill.server.service import service_of

router = APIRouter(prefix="/api", tags=["llm-inference"])

# The settings that llm-inference gives a model for which it has no file.
_TEMPLATE: Json = {
    "engine": {"max_num_sequence": 18},
    "defaults": {
        "min_tokens": 16,
        "max_tokens": 128,
        "temperature": 0.7,
        "top_p": 0.8,
        "top_k": 50,
        "repetition_penalty": 1.1,
    },
}
_RAY_STATES: dict[State, tuple[str, str]] = {
    "ready": ("RUNNING", "HEALTHY"),
    "unloaded": ("RUNNING", "HEALTHY"),
    "loading": ("DEPLOYING", "UPDATING"),
    "updating": ("DEPLOYING", "UPDATING"),
    "unloading": ("DELETING", "UPDATING"),
    "failed": ("DEPLOY_FAILED", "UNHEALTHY"),
}


class Identity(Section):
    model_config = Section.model_config | {"extra": "ignore"}

    model_id: Text
    model_revision: Text = "main"

    def app_of(self, user: str) -> str:
        named = f"{self.model_id}-{self.model_revision}".encode(errors="replace")
        return f"{user}-{hashlib.md5(named, usedforsecurity=False).hexdigest()[:12]}"


class Workers(Section):
    num_workers: Positive = 1
    num_gpus_per_worker: Amount = 1
    num_cpus_per_worker: Amount = 1


class Spec(Identity):
    is_oob: bool = False
    scaling_config: Workers


class Update(Section):
    model: Spec


Item = TypeVar("Item", bound=Section)


@router.post("/start_serving")
async def start_serving(request: Request) -> Response:
    """Start an application's models, and answer before they are ready."""
    user, started = _user(request), {}
    for spec in _listed(Spec, await read_value(request)):
        entry = _entry(request, spec, spec.app_of(user))
        await service_of(request).models.submit(entry)
        started[entry.predict.app] = entry.model_dump(mode="json", exclude_defaults=True)
    return json_response(started)


@router.get("/list_serving")
async def list_serving(request: Request) -> Response:
    """List the started applications and their models."""
    user, models = _user(request), service_of(request).models
    given = _listed(Identity, await read_value(request)) if await request.body() else []
    wanted = {identity.app_of(user) for identity in given}
    listing: Json = {}
    for status in (await models.status()).models:
        entry = models.entries.get(status.name)
        if entry is None or user not in (app := entry.predict.app, app.rpartition("-")[0]):
            continue
        if app in wanted or not wanted:
            usual = {"application_status": "RUNNING", "deployments_status": {}}
            record = listing.setdefault(app, {"status": {app: usual}, "url": {}})
            whole, own = _RAY_STATES[status.state]
            if whole != "RUNNING":
                record["status"][app]["application_status"] = whole
            record["status"][app]["deployments_status"][encoded_id_of(entry)] = own
            record["url"][id_of(entry)] = f"{path_of(entry)}/run/predict"
    return json_response(listing)


@router.post("/update_serving")
async def update_serving(request: Request) -> Response:
    """Set a model's workers, start it if necessary, and answer when it is ready."""
    spec = _parsed(Update, await read_value(request)).model
    entry = _entry(request, spec, spec.app_of(request.headers.get("user-name", "default")))
    await service_of(request).models.put(entry)
    return json_response({"url": f"{path_of(entry)}/run/predict", "models": spec.model_dump()})


@router.post("/stop_serving")
async def stop_serving(request: Request) -> Response:
    """Stop the models of the given applications."""
    user, stopped = _user(request), []
    for identity in _listed(Identity, await read_value(request)):
        for entry in entries_in(request, identity.app_of(user)):
            await service_of(request).models.remove(entry.name)
            stopped.append(id_of(entry))
    return json_response({"Stopped Serving": stopped})


def _user(request: Request) -> str:
    if not (user := request.headers.get("user-name")):
        raise BadRequestError("The header user-name is needed.")
    return user


def _parsed(kind: type[Item], value: Any) -> Item:
    return parse(kind, value, lambda _, problem: BadRequestError(problem), "The body")


def _listed(kind: type[Item], value: Any) -> list[Item]:
    return [_parsed(kind, item) for item in (value if isinstance(value, list) else [value])]


def _entry(request: Request, spec: Spec, app: str) -> ModelEntry:
    """With `is_oob` the model keeps its own sampling values."""
    workers, revision = spec.scaling_config, spec.model_revision
    own = [entry.name for entry in entries_in(request, app)]
    is_taken = spec.model_id in service_of(request).models.served_names
    fields = {
        "model": spec.model_id if revision == "main" else f"{spec.model_id}@{revision}",
        "name": own[0] if own else f"{app}/{spec.model_id}" if is_taken else spec.model_id,
        "num_workers": workers.num_workers,
        "cpus": workers.num_cpus_per_worker,
        "gpus": workers.num_gpus_per_worker,
        "autoscaling": {"min_replicas": 0, "max_replicas": 8},
        "predict": {"app": app, "max_input_words": 800},
    }
    return entry_of(fields if spec.is_oob else fields | _TEMPLATE)
