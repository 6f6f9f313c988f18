"""What Ollama's clients ask about a server and its models."""

import hashlib
from importlib.metadata import version

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.facts import ModelFacts
from tokenmill.server.bodies import Json, json_response, read_object
from tokenmill.server.models.directory import Offer
from tokenmill.server.ollama.options import ShowRequest
from tokenmill.server.ollama.replies import timestamp
from tokenmill.server.openapi import described
from tokenmill.server.service import service_of

router = APIRouter(prefix="/api")

# Clients compare this with the release of Ollama that brought a feature.
_API_VERSION = "0.12.11"
_NEVER = "2262-01-01T00:00:00+00:00"


@router.get("/version", **described(None, Json))
async def ollama_version() -> Response:
    """The release of Ollama whose API this follows, and our own."""
    return json_response({"version": _API_VERSION, "tokenmill": version("tokenmill")})


@router.get("/tags", **described(None, Json))
async def ollama_tags(request: Request) -> Response:
    """Every model. One that has never been loaded or described has no size and no details."""
    models = service_of(request).models
    cards = [_card(offer, models.facts.get(offer.entry.name)) for offer in models.offers.values()]
    return json_response({"models": cards})


@router.get("/ps", **described(None, Json))
async def ollama_ps(request: Request) -> Response:
    """The loaded models."""
    models, cards = service_of(request).models, []
    for status in (await models.status()).models:
        facts, offer = status.facts, models.offers.get(status.name)
        if status.state != "ready" or facts is None or offer is None:
            continue
        running = {
            "size": facts.gpu_memory_bytes or facts.memory_bytes,
            "size_vram": facts.gpu_memory_bytes,
            "context_length": facts.context_window,
            "expires_at": _NEVER if status.unloads_at is None else timestamp(status.unloads_at),
        }
        cards.append(_card(offer, facts) | running)
    return json_response({"models": cards})


@router.post("/show", **described(ShowRequest, Json))
async def ollama_show(request: Request) -> Response:
    """A model's details and capabilities."""
    body = await read_object(request)
    model = service_of(request).model(body.get("model") or body.get("name"))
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
    shown = {
        "template": facts.chat_template or "",
        "model_info": info,
        "capabilities": _capabilities(facts),
    }
    return json_response(_card(model.offer, facts) | shown)


def _card(offer: Offer, facts: ModelFacts | None) -> Json:
    entry = offer.entry
    identity = repr((entry.model, entry.quantization, offer.adapter and entry.lora[offer.adapter]))
    return {
        "name": offer.name,
        "model": offer.name,
        "modified_at": timestamp(offer.created),
        "size": 0 if facts is None else facts.weight_bytes,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": {} if facts is None else _details(facts),
    }


def _details(facts: ModelFacts) -> Json:
    count = facts.parameters
    return {
        "parent_model": "",
        "format": facts.container,
        "family": facts.architecture,
        "families": [facts.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": facts.formats.upper(),
    }


def _capabilities(facts: ModelFacts) -> list[str]:
    has = {
        "completion": facts.use not in ("embed", "rerank", "classify"),
        "embedding": facts.use == "embed",
        "tools": facts.use == "chat",
        "vision": facts.takes_images,
        "thinking": facts.use == "chat" and facts.thinks,
    }
    return [name for name, is_there in has.items() if is_there]
