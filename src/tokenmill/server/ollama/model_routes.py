"""What Ollama's clients ask about a server and its models."""

import hashlib
from importlib.metadata import version

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.facts import ModelFacts
from tokenmill.server.bodies import Json, json_response, read_object
from tokenmill.server.ollama.from_events import timestamp
from tokenmill.server.ollama.leniency import in_lower_case
from tokenmill.server.ollama.schema import PullBody, ShowBody
from tokenmill.server.openapi import described
from tokenmill.server.registry.base import ServedName
from tokenmill.server.service import ServedModel, service_of

router = APIRouter(prefix="/api")

# Clients compare this with the release of Ollama that brought a feature.
_API_VERSION = "0.12.11"
_NEVER = "2262-01-01T00:00:00+00:00"


@router.head("/version", include_in_schema=False)
@router.get("/version", **described(None, Json))
async def ollama_version() -> Response:
    """The release of Ollama whose API this follows, and our own."""
    return json_response({"version": _API_VERSION, "tokenmill": version("tokenmill")})


@router.head("/tags", include_in_schema=False)
@router.get("/tags", **described(None, Json))
async def ollama_tags(request: Request) -> Response:
    """Every model. One that has never been loaded or described has no size and no details."""
    models = service_of(request).models
    cards = [
        _card(served_name, models.facts.get(served_name.entry.name))
        for served_name in models.served_names.values()
    ]
    return json_response({"models": cards})


@router.get("/ps", **described(None, Json))
async def ollama_ps(request: Request) -> Response:
    """The loaded models."""
    models, cards = service_of(request).models, []
    for status in (await models.status()).models:
        facts, served_name = status.facts, models.served_names.get(status.name)
        if status.state != "ready" or facts is None or served_name is None:
            continue
        running = {
            "size": facts.gpu_memory_bytes or facts.memory_bytes,
            "size_vram": facts.gpu_memory_bytes,
            "context_length": facts.context_window,
            "expires_at": _NEVER if status.unloads_at is None else timestamp(status.unloads_at),
        }
        cards.append(_card(served_name, facts) | running)
    return json_response({"models": cards})


@router.post("/show", **described(ShowBody, Json))
async def ollama_show(request: Request) -> Response:
    """A model's details and capabilities."""
    model = await _named_model(request)
    facts = await model.describe()
    family = facts.architecture
    info = {
        "general.architecture": family,
        "general.basename": model.name,
        "general.parameter_count": facts.parameters,
        f"{family}.context_length": facts.context_window,
    }
    if facts.embedding_width is not None:
        info[f"{family}.embedding_length"] = facts.embedding_width
    shown = {"template": facts.chat_template or "", "model_info": info}
    return json_response(_card(model.served_name, facts) | shown)


@router.post("/pull", **described(PullBody, Json))
async def ollama_pull(request: Request) -> Response:
    """Download a model of this server's, if need be. Many apps ask for that as they start."""
    await (await _named_model(request)).describe()
    # One line is both a whole reply and a stream of one record.
    return Response('{"status": "success"}\n', media_type="application/json")


async def _named_model(request: Request) -> ServedModel:
    body = in_lower_case(await read_object(request))
    return service_of(request).model(body.get("model") or body.get("name"))


def _card(served_name: ServedName, facts: ModelFacts | None) -> Json:
    entry = served_name.entry
    identity = repr(
        (entry.model, entry.quantization, served_name.adapter and entry.lora[served_name.adapter])
    )
    card = {
        "name": served_name.name,
        "model": served_name.name,
        "modified_at": timestamp(served_name.created),
        "size": 0 if facts is None else facts.weight_bytes,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": {} if facts is None else _details(facts),
    }
    if facts is None:
        return card
    return card | {"capabilities": _capabilities(facts.of_adapter(served_name.adapter))}


def _details(facts: ModelFacts) -> Json:
    count = facts.parameters
    return {
        "parent_model": "",
        "format": facts.container,
        "family": facts.architecture,
        "families": [facts.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": facts.formats.upper(),
        "context_length": facts.context_window,
    }


def _capabilities(facts: ModelFacts) -> list[str]:
    has = {
        "completion": facts.use not in ("embed", "rerank", "classify", "tag"),
        "embedding": facts.use == "embed",
        "tools": facts.use == "chat",
        "insert": facts.fills_in_middle,
        "vision": facts.takes_images,
        "thinking": facts.use == "chat" and facts.thinks,
    }
    return [name for name, is_there in has.items() if is_there]
