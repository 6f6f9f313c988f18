"""`POST /library/fit`: whether a model on the hub would fit, before it is pulled."""

from functools import partial

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response
from typing_extensions import TypedDict

from tokenmill.api.openai.results import Result
from tokenmill.catalog import fit
from tokenmill.catalog.reading import entry_of
from tokenmill.contracts.errors import LibraryError
from tokenmill.frontend.validation import validate
from tokenmill.loaders.sources import names
from tokenmill.loaders.sources.downloads import without_secrets
from tokenmill.loaders.sources.hub_name import parse_hub_name
from tokenmill.loaders.sources.local_model import LocalModel
from tokenmill.server.bodies import json_response, read_object
from tokenmill.server.ollama.access import require_manager
from tokenmill.server.ollama.library_routes import in_library_thread
from tokenmill.server.openapi import described
from tokenmill.server.service import service_of

router = APIRouter(tags=["Administration"])


class FitBody(TypedDict):
    model: str


class FitChoice(Result):
    quantization: str
    file_bytes: int
    memory_bytes: int
    is_estimate: bool
    fits: bool


class ModelFit(Result):
    context: int
    choices: list[FitChoice]
    """The smallest first."""


@router.post("/library/fit", **described(FitBody, ModelFit))
async def library_fit(request: Request) -> Response:
    """Estimate a Hub model's size and memory at each quantization, without downloading it."""
    require_manager(request)
    name = validate(FitBody, await read_object(request))["model"]
    found = await in_library_thread(partial(_assess, name))
    usable = service_of(request).models.usable_bytes or found.usable_bytes
    choices = [
        FitChoice(
            quantization=one.quantization,
            file_bytes=one.file_bytes,
            memory_bytes=one.memory_bytes,
            is_estimate=one.is_estimate,
            fits=one.memory_bytes <= usable,
        )
        for one in found.choices
    ]
    return json_response(ModelFit(context=found.context, choices=choices))


def _assess(name: str) -> fit.Fit:
    source = _source_of(name)
    with fit.outline_of(source) as outline:
        return fit.assess(outline, entry_of({"model": source}).load_options())


def _source_of(name: str) -> str:
    """As for a pull, a name leads to the library or the hub, and never to a path or a URL."""
    meaning = names.meaning_of(name, exact=True)
    if isinstance(meaning, LocalModel):
        return meaning.source
    if (on_hub := parse_hub_name(meaning)) is None or not fit.has_outline(meaning):
        raise LibraryError(f"{without_secrets(name)!r} is not a Hugging Face model's name.")
    return meaning if on_hub.has_prefix else f"hf://{meaning}"
