"""The served models, and their tokenizers."""

from datetime import datetime, timezone
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.facts import ModelFacts
from tokenmill.server.bodies import json_response, read_object, report_ignored, split_known
from tokenmill.server.models.directory import Directory, Offer
from tokenmill.server.models.jobs import Operation
from tokenmill.server.models.tokenizing import (
    Detokenized,
    DetokenizeRequest,
    Tokenized,
    TokenizeRequest,
)
from tokenmill.server.openapi import described
from tokenmill.server.service import service_of

router = APIRouter()


class Model(BaseModel):
    """OpenAI's fields, and then Anthropic's."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tokenmill"
    max_model_len: int | None
    """None until the model has been loaded or described."""
    type: Literal["model"] = "model"
    display_name: str
    created_at: datetime


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]
    has_more: bool = False


@router.get("/v1/models", **described(None, ModelList))
async def list_models(request: Request) -> Response:
    models = service_of(request).models
    return json_response(ModelList(data=[_card(models, one) for one in models.offers.values()]))


@router.get("/v1/models/{name:path}", **described(None, Model))
async def retrieve_model(request: Request, name: str) -> Response:
    if not name:
        return await list_models(request)
    models = service_of(request).models
    return json_response(_card(models, models.find(name)))


def _card(models: Directory, offer: Offer) -> Model:
    facts = models.facts.get(offer.entry.name)
    return Model(
        id=offer.name,
        created=offer.created,
        max_model_len=None if facts is None else facts.context_window,
        display_name=offer.name,
        created_at=datetime.fromtimestamp(offer.created, timezone.utc),
    )


@router.get("/describe/{name:path}", **described(None, ModelFacts))
async def describe(request: Request, name: str) -> Response:
    """What a model is for, and its sizes. This may download it."""
    return json_response(await service_of(request).model(name).describe())


@router.post("/tokenize", **described(TokenizeRequest, Tokenized))
async def tokenize(request: Request) -> Response:
    """The tokens that a completion would make of `prompt`, or a chat of `messages`."""
    return await _answer(request, "tokenize", TokenizeRequest)


@router.post("/detokenize", **described(DetokenizeRequest, Detokenized))
async def detokenize(request: Request) -> Response:
    """The text of the tokens, with control tokens spelled out."""
    return await _answer(request, "detokenize", DetokenizeRequest)


async def _answer(request: Request, operation: Operation, kind: type) -> Response:
    fields, ignored = split_known(await read_object(request), kind.__annotations__)
    result = await service_of(request).model(fields.get("model")).call(operation, fields)
    return json_response(result, report_ignored(request, ignored))
