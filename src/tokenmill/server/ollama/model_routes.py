"""What Ollama's clients ask about a server and its models."""

import asyncio
import hashlib
from collections.abc import Iterable
from importlib.metadata import version

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.facts import ModelFacts
from tokenmill.catalog.library import LocalModel, Summary
from tokenmill.catalog.modelfile import modelfile_text
from tokenmill.catalog.ollama_settings import shown_settings
from tokenmill.catalog.schema import ModelEntry
from tokenmill.catalog.summary import summary_if_readable
from tokenmill.server.bodies import Json, json_response, read_object
from tokenmill.server.errors import ApiError
from tokenmill.server.ollama.from_events import timestamp
from tokenmill.server.ollama.leniency import in_lower_case
from tokenmill.server.ollama.schema import ShowBody
from tokenmill.server.openapi import described
from tokenmill.server.registry.base import ModelRegistry, ServedName
from tokenmill.server.service import service_of

router = APIRouter(prefix="/api", tags=["Ollama"])

# Clients compare this with the release of Ollama that brought a feature.
_API_VERSION = "0.12.11"
_NEVER = "2262-01-01T00:00:00+00:00"


@router.head("/version", include_in_schema=False)
@router.get("/version", **described(None, Json))
async def ollama_version() -> Response:
    """Return the version of Ollama whose API is followed, and tokenmill's version."""
    return json_response({"version": _API_VERSION, "tokenmill": version("tokenmill")})


@router.head("/tags", include_in_schema=False)
@router.get("/tags", **described(None, Json))
async def ollama_tags(request: Request) -> Response:
    """List all models. A model that is not downloaded yet has no size and no details."""
    models = service_of(request).models
    return json_response({"models": await _cards(models, models.served_names.values())})


@router.get("/ps", **described(None, Json))
async def ollama_ps(request: Request) -> Response:
    """List the loaded models."""
    models, cards = service_of(request).models, []
    for status in (await models.status()).models:
        facts, served_name = status.facts, models.served_names.get(status.name)
        if status.state != "ready" or facts is None or served_name is None:
            continue
        running = {
            "size": facts.gpu_memory_bytes + facts.offloaded_bytes or facts.memory_bytes,
            "size_vram": facts.gpu_memory_bytes,
            "context_length": facts.context_window,
            "expires_at": _NEVER if status.unloads_at is None else timestamp(status.unloads_at),
        }
        (card,) = await _cards(models, [served_name])
        cards.append(card | running)
    return json_response({"models": cards})


@router.post("/show", **described(ShowBody, Json))
async def ollama_show(request: Request) -> Response:
    """Return a model's details, capabilities and settings, without loading it."""
    service, body = service_of(request), in_lower_case(await read_object(request))
    model = service.model(body.get("model") or body.get("name"))
    entry = model.served_name.entry
    shown = shown_settings(entry) | {"modelfile": modelfile_text(entry, source=model.name)}
    try:
        facts = await model.describe()
    except ApiError:
        # A model that cannot load, as for want of memory, still has what its headers say.
        (card,) = await _cards(service.models, [model.served_name])
        if not card["details"]:
            raise
        return json_response(card | shown | {"model_info": None})
    (card,) = await _cards(service.models, [model.served_name])
    shown |= {"template": facts.chat_template or "", "model_info": _info(model.name, facts)}
    return json_response(card | shown)


def _info(name: str, facts: ModelFacts) -> Json:
    family = facts.architecture
    info = {
        "general.architecture": family,
        "general.basename": name,
        "general.parameter_count": facts.parameters,
        f"{family}.context_length": facts.context_window,
    }
    if facts.embedding_width is not None:
        info[f"{family}.embedding_length"] = facts.embedding_width
    return info


async def _cards(models: ModelRegistry, served_names: Iterable[ServedName]) -> list[Json]:
    wanted = [(served, models.facts.get(served.entry.name)) for served in served_names]

    def read() -> list[Json]:
        return [_card(one, facts, models.stored_model(one.entry.name)) for one, facts in wanted]

    return await asyncio.to_thread(read)


def _card(served_name: ServedName, facts: ModelFacts | None, stored: LocalModel | None) -> Json:
    """The size, the date and the details are the files', so a load changes none of them."""
    entry = served_name.entry
    adapter = served_name.adapter and entry.lora[served_name.adapter]
    identity = repr((stored.digest if stored else entry.model, entry.quantization, adapter))
    card = {
        "name": served_name.name,
        "model": served_name.name,
        "modified_at": timestamp(stored.modified if stored else served_name.created),
        "size": stored.size if stored else facts.weight_bytes if facts else 0,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": _details(entry, facts, summary_if_readable(stored)),
    }
    if facts is None:
        return card
    return card | {"capabilities": _capabilities(facts.of_adapter(served_name.adapter))}


def _details(entry: ModelEntry, facts: ModelFacts | None, summary: Summary | None) -> Json:
    """Only the context window is the server's, once it has sized the model."""
    if summary is None:
        if facts is None:
            return {}
        summary = Summary(facts.container, facts.architecture, None, facts.formats, None)
    count = summary.parameters or (facts.parameters if facts else None)
    return {
        "parent_model": "",
        "format": summary.format.lower(),
        "family": summary.family,
        "families": [summary.family],
        "parameter_size": _parameter_size(count) if count else "",
        "quantization_level": (entry.quantization or summary.quantization).upper(),
        "context_length": facts.context_window if facts else summary.context_window,
    }


def _parameter_size(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"


def _capabilities(facts: ModelFacts) -> list[str]:
    has = {
        "completion": facts.use not in ("embed", "rerank", "classify", "tag", "transcribe"),
        "embedding": facts.use == "embed",
        "tools": facts.use == "chat",
        "insert": facts.fills_in_middle,
        "vision": facts.takes_images,
        "thinking": facts.use == "chat" and facts.thinks,
    }
    return [name for name, is_there in has.items() if is_there]
