"""What `run`, `chat` and `status` ask of their own user's server, over its Unix socket."""

import asyncio
import contextlib
import os
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends
from starlette.requests import Request
from starlette.responses import Response
from typing_extensions import Required, TypedDict

from tokenmill.catalog.library_settings import entry_for
from tokenmill.catalog.schema import ModelEntry
from tokenmill.config.engine import EngineConfig
from tokenmill.config.models import ModelOptions
from tokenmill.config.option import options_of
from tokenmill.contracts.errors import TokenmillError
from tokenmill.frontend.validation import validate
from tokenmill.loaders.sources.hub_name import parse_hub_name
from tokenmill.loaders.sources.locate import as_path, find_on_disk, model_with_settings
from tokenmill.loaders.sources.names import is_reserved
from tokenmill.server.bodies import json_response, read_object
from tokenmill.server.errors import ApiError
from tokenmill.server.middleware.callers import is_owner
from tokenmill.server.registry.base import ModelRegistry, ServedName
from tokenmill.server.service import service_of
from tokenmill.system import variables

_REPLY_SETTINGS = (
    *("quantization", "adapter", "mmproj", "defaults"),
    *("system", "messages", "chat_template", "reasoning_effort"),
)
_ENGINE_SETTINGS = (
    *("kv_cache_dtype", "max_single_sequence_length"),
    *("sliding_window_size", "attention_sink_size"),
)
_FILES = "the model's files"

_version = cache(version)


async def _require_owner(request: Request) -> None:
    if not is_owner(request.scope):
        raise ApiError(403, "This route answers only on the server's Unix socket.")


router = APIRouter(prefix="/admin", include_in_schema=False, dependencies=[Depends(_require_owner)])


class RequestedModel(TypedDict, total=False):
    model: Required[str]
    """As the user typed it."""
    folder: Required[str]
    """The command's working folder."""
    options: Required[dict[str, Any]]
    """The fields of ModelOptions and EngineConfig that the user gave."""
    instruction_set: str


@router.get("/server")
async def about(request: Request) -> Response:
    service = request.app.state.service
    facts = {"url": service.url, "pid": os.getpid(), "version": _version("tokenmill")}
    facts |= {
        "serves_library": service.models.serves_library,
        "keep_alive_seconds": service.settings.keep_alive_seconds,
    }
    return json_response(facts)


@router.post("/match")
async def match(request: Request) -> Response:
    """The served model that a command means, and the flags in which it differs from the command."""
    wanted = validate(RequestedModel, await read_object(request))
    models = service_of(request).models
    served = await _served_name(models, wanted)
    changes = await _changes(models, served, wanted)
    if models.follows_disk and (served is None or changes):
        await models.rescan()
        served = await _served_name(models, wanted)
        changes = await _changes(models, served, wanted)
    if served is None:
        return json_response({"name": None})
    settings = _own_settings(served.entry) | _own_engine_settings(served.entry)
    return json_response(
        {
            "name": served.name,
            "differences": changes + _differences(served.entry, wanted),
            "settings": sorted(settings - wanted["options"].keys()),
            "is_loaded": models.is_loaded(served.entry.name),
        }
    )


async def _served_name(models: ModelRegistry, wanted: RequestedModel) -> ServedName | None:
    """A path means those files, even where a served model has the same text as its name."""
    name = wanted["model"]
    try:
        path = as_path(name, start=wanted["folder"])
    except TokenmillError:  # The command's own load reports that.
        return None
    if path is None:
        with contextlib.suppress(ApiError):
            return models.find(name)
        if models.serves_library:
            return models.find_by_part(name)
    # A model with its own system prompt or other settings matches only by name, not by files.
    plain = [
        served
        for served in models.served_names.values()
        if served.adapter is None and _own_settings(served.entry) <= {"quantization"}
    ]
    return await asyncio.to_thread(_with_same_files, models, plain, name, path)


def _with_same_files(
    models: ModelRegistry, candidates: list[ServedName], name: str, path: Path | None
) -> ServedName | None:
    with contextlib.suppress(TokenmillError):
        # A path in the server's working folder is not what the command means.
        if path is None and as_path(name) is None and model_with_settings(name) is None:
            path = find_on_disk(name)
    if path is None:
        return None
    for served in candidates:
        stored = models.stored_model(served.entry.name)
        if stored is not None and stored.path.resolve() == path.resolve():
            return served
    return None


async def _changes(
    models: ModelRegistry, served: ServedName | None, wanted: RequestedModel
) -> list[str]:
    """How the served model differs from the one that the command would read from the disk now."""

    def compare(name: str, entry: ModelEntry) -> list[str]:
        if models.is_outdated(entry.name):
            return [_FILES]
        if not is_reserved(name) and not parse_hub_name(name):  # Only this server has the name.
            return []
        meant, stored = find_on_disk(name), models.stored_model(entry.name)
        if meant is not None and (stored is None or stored.path.resolve() != meant.resolve()):
            return [_FILES]
        if (created := model_with_settings(name)) is None:
            return []
        own = entry_for(created)
        own.quantization = own.quantization or entry.quantization
        compared = [key for key in _REPLY_SETTINGS if key not in wanted["options"]]
        return [f"the model's {key}" for key in compared if vars(own)[key] != vars(entry)[key]]

    if served is None:
        return []
    try:
        return await asyncio.to_thread(compare, served.name, served.entry)
    except (TokenmillError, OSError):  # The command's own load reports that.
        return [_FILES]


def _own_engine_settings(entry: ModelEntry) -> set[str]:
    usual = EngineConfig()
    return {name for name in _ENGINE_SETTINGS if vars(entry.engine)[name] != vars(usual)[name]}


def _own_settings(entry: ModelEntry) -> set[str]:
    """The names of the entry's settings that change the model's replies."""
    return {name for name, value in entry if name in _REPLY_SETTINGS and value}


def _differences(entry: ModelEntry, wanted: RequestedModel) -> list[str]:
    declared = {**options_of(EngineConfig), **options_of(ModelOptions)}
    own = vars(entry.engine) | {name: getattr(entry, name) for name in options_of(ModelOptions)}
    flags = [
        declared[name].flag if name in declared else name
        for name, value in wanted["options"].items()
        if name not in own or not _is_same(own[name], value, wanted["folder"])
    ]
    if wanted.get("instruction_set") not in (None, "", variables.ISA.read()):
        flags.append(variables.ISA.name)
    return flags


def _is_same(own: object, given: object, folder: str) -> bool:
    """A relative path is the same only if it leads both processes to the same file."""
    if isinstance(own, list | tuple) and isinstance(given, list):
        return len(own) == len(given) and all(
            _is_same(mine, theirs, folder) for mine, theirs in zip(own, given, strict=True)
        )
    if isinstance(own, str | os.PathLike) and isinstance(given, str):
        paths = _existing_path(os.fspath(own)), _existing_path(given, folder)
        return paths[0] == paths[1] if any(paths) else os.fspath(own) == given
    return own == given


def _existing_path(text: str, folder: str = ".") -> Path | None:
    path = os.path.join(folder, os.path.expanduser(text))
    return Path(path).resolve() if os.path.exists(path) else None
