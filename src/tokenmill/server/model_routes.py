"""The served models, and their tokenizers."""

import asyncio
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, StrictBool
from starlette.requests import Request
from starlette.responses import Response
from typing_extensions import Required, TypedDict

from tokenmill.api.async_engine import AsyncEngine
from tokenmill.api.call import check_text_size
from tokenmill.api.format_options import Tools
from tokenmill.api.options import Conversation, TokenId
from tokenmill.api.validation import validate
from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.bodies import Json, json_response, read_object, report_ignored, split_known
from tokenmill.server.openapi import described
from tokenmill.server.service import ServedModel, service_of
from tokenmill.text.messages import text_length

router = APIRouter()


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "tokenmill"
    max_model_len: int


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class TokenizeRequest(TypedDict, total=False):
    model: str | None
    prompt: str | None
    add_special_tokens: StrictBool | None
    messages: Conversation | None
    tools: Tools | None
    chat_template_kwargs: Json | None


class Tokenized(BaseModel):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeRequest(TypedDict, total=False):
    model: str | None
    tokens: Required[list[TokenId]]


class Detokenized(BaseModel):
    prompt: str


@router.get("/v1/models", **described(None, ModelList))
async def list_models(request: Request) -> Response:
    return json_response(ModelList(data=[_card(model) for model in service_of(request).offered]))


@router.get("/v1/models/{name:path}", **described(None, Model))
async def retrieve_model(request: Request, name: str) -> Response:
    if not name:
        return await list_models(request)
    return json_response(_card(service_of(request).model(name)))


def _card(model: ServedModel) -> Model:
    window = model.engine.max_input_sequence_length
    return Model(id=model.name, created=model.created, max_model_len=window)


@router.post("/tokenize", **described(TokenizeRequest, Tokenized))
async def tokenize(request: Request) -> Response:
    """The tokens that a completion would make of `prompt`, or a chat of `messages`."""
    fields, ignored = split_known(await read_object(request), TokenizeRequest.__annotations__)
    engine = service_of(request).model(fields.get("model")).engine
    tokens = await asyncio.to_thread(_tokenize, engine, fields)
    window = engine.max_input_sequence_length
    result = Tokenized(tokens=tokens, count=len(tokens), max_model_len=window)
    return json_response(result, report_ignored(request, ignored))


def _tokenize(engine: AsyncEngine, fields: Json) -> list[int]:
    options = validate(TokenizeRequest, fields)
    prompt, messages = options.get("prompt"), options.get("messages")
    if prompt is not None and messages is None:
        check_text_size(len(prompt), "prompt")
        return engine.tokenizer.encode(prompt, options.get("add_special_tokens") is not False)
    if prompt is not None or messages is None:
        raise BadRequestError("Give either prompt or messages.", "prompt")
    if options.get("add_special_tokens"):
        message = "In a chat, only the template adds special tokens."
        raise BadRequestError(message, "add_special_tokens")
    check_text_size(text_length(messages), "messages")
    variables = options.get("chat_template_kwargs")
    return engine.conv_template.encode(messages, variables, options.get("tools") or ())


@router.post("/detokenize", **described(DetokenizeRequest, Detokenized))
async def detokenize(request: Request) -> Response:
    """The text of the tokens, with control tokens spelled out."""
    fields, ignored = split_known(await read_object(request), DetokenizeRequest.__annotations__)
    engine = service_of(request).model(fields.get("model")).engine
    text = await asyncio.to_thread(_detokenize, engine, fields)
    return json_response(Detokenized(prompt=text), report_ignored(request, ignored))


def _detokenize(engine: AsyncEngine, fields: Json) -> str:
    tokens = validate(DetokenizeRequest, fields)["tokens"]
    for token in set(tokens):
        if not engine.tokenizer.has(token):
            raise BadRequestError(f"tokens: the tokenizer has no token {token}.", "tokens")
    return engine.tokenizer.decode(tokens, skip_special_tokens=False)
