"""`GET /library`: each model's size and whether it fits, and whether the caller may change them."""

import asyncio

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.openai.results import Result
from tokenmill.catalog.schema import ModelEntry
from tokenmill.catalog.summary import summary_if_readable
from tokenmill.server.bodies import json_response
from tokenmill.server.ollama.access import refusal_to_manage
from tokenmill.server.openapi import described
from tokenmill.server.registry.base import ModelRegistry
from tokenmill.server.registry.shares import estimated_bytes
from tokenmill.server.service import service_of

router = APIRouter(tags=["Monitoring"])


class LibraryModel(Result):
    """The fields about its files are null until it has been downloaded."""

    name: str
    store: str | None = None
    file_bytes: int | None = None
    parameters: int | None = None
    quantization: str | None = None
    memory_bytes: int | None = None
    is_estimate: bool = False
    """Whether the memory is judged by the files' size, as it is until the model is described."""
    fits: bool | None = None


class Refusal(Result):
    code: str | None
    message: str


class Library(Result):
    models: list[LibraryModel]
    usable_bytes: int | None
    """The part of the memory budget that models may take, if there is a budget."""
    refusal: Refusal | None
    """Why this caller may not pull or delete models."""


@router.get("/library", **described(None, Library))
async def library(request: Request) -> Response:
    """List each model's size on disk and the memory that it needs, without loading it."""
    models = service_of(request).models
    entries = list(models.entries.values())
    listed = await asyncio.to_thread(lambda: [_listed(models, entry) for entry in entries])
    error = refusal_to_manage(request)
    refusal = None if error is None else Refusal(code=error.code, message=str(error))
    return json_response(Library(models=listed, usable_bytes=models.usable_bytes, refusal=refusal))


def _listed(models: ModelRegistry, entry: ModelEntry) -> LibraryModel:
    listed = LibraryModel(name=entry.name)
    if (stored := models.stored_model(entry.name)) is not None:
        listed.store, listed.file_bytes = stored.store, stored.size
        if summary := summary_if_readable(stored):
            listed.parameters = summary.parameters
            listed.quantization = (entry.quantization or summary.quantization).upper()
    if (facts := models.facts.get(entry.name)) is not None:
        listed.memory_bytes, listed.parameters = facts.memory_bytes, facts.parameters
    elif stored is not None:
        listed.memory_bytes, listed.is_estimate = estimated_bytes(entry), True
    if listed.memory_bytes is not None and models.usable_bytes is not None:
        listed.fits = listed.memory_bytes <= models.usable_bytes
    return listed
