"""The served models, and their tokenizers."""

from datetime import datetime, timezone
from functools import partial

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.api.facts import ModelFacts
from tokenmill.api.openai.to_request import field_name, to_chat
from tokenmill.contracts.errors import BadRequestError, FieldPath
from tokenmill.server.bodies import Json, body_size, json_response, read_known, report_ignored
from tokenmill.server.openai.routes import translate
from tokenmill.server.openai.schema import (
    DetokenizeBody,
    Detokenized,
    Model,
    ModelList,
    TokenizeBody,
    Tokenized,
    TokenizerInfo,
)
from tokenmill.server.openapi import described
from tokenmill.server.registry.base import ModelRegistry, ServedName
from tokenmill.server.registry.jobs import Detokenize, Tokenize, Tokens
from tokenmill.server.replies import write_reply
from tokenmill.server.service import service_of

router = APIRouter()


@router.get("/v1/models", tags=["OpenAI"], **described(None, ModelList))
async def list_models(request: Request) -> Response:
    """List the models, with their aliases and adapters."""
    models = service_of(request).models
    return json_response(
        ModelList(data=[_card(models, one) for one in models.served_names.values()])
    )


@router.get("/v1/models/{name:path}", tags=["OpenAI"], **described(None, Model))
async def retrieve_model(request: Request, name: str) -> Response:
    """Describe one model. `max_model_len` is null until it has been loaded or described."""
    if not name:
        return await list_models(request)
    models = service_of(request).models
    return json_response(_card(models, models.find(name)))


def _card(models: ModelRegistry, served_name: ServedName) -> Model:
    facts = models.facts.get(served_name.entry.name)
    return Model(
        id=served_name.name,
        created=served_name.created,
        max_model_len=None if facts is None else facts.context_window,
        display_name=served_name.name,
        created_at=datetime.fromtimestamp(served_name.created, timezone.utc),
    )


@router.get("/describe/{name:path}", tags=["Monitoring"], **described(None, ModelFacts))
async def describe(request: Request, name: str) -> Response:
    """Return a model's use, sizes and chat template. This may download it, but not load it."""
    return json_response(await service_of(request).model(name).describe())


@router.post("/tokenize", tags=["vLLM"], **described(TokenizeBody, Tokenized))
async def tokenize(request: Request) -> Response:
    """Convert `prompt`, `content` or a chat's `messages` into the tokens that the model sees."""
    fields, ignored = await read_known(request, TokenizeBody)
    model = service_of(request).model(fields.get("model"))
    body, command = await translate(request, TokenizeBody, _tokenize_command, fields)
    tokens = await model.call(command, partial(_tokenize_field, body))
    headers = report_ignored(request, ignored)
    return await write_reply(body_size(request), partial(_tokenized, tokens), headers)


@router.post("/detokenize", tags=["vLLM"], **described(DetokenizeBody, Detokenized))
async def detokenize(request: Request) -> Response:
    """Convert tokens into text, with control tokens spelled out."""
    fields, ignored = await read_known(request, DetokenizeBody)
    model = service_of(request).model(fields.get("model"))
    _, command = await translate(
        request, DetokenizeBody, lambda body: Detokenize(body["tokens"]), fields
    )
    text = await model.call(command)
    headers = report_ignored(request, ignored)
    return await write_reply(len(text), lambda: Detokenized(prompt=text, content=text), headers)


@router.get("/tokenizer_info", tags=["vLLM"], **described(None, TokenizerInfo))
async def tokenizer_info(request: Request, model: str | None = None) -> Response:
    """Return a model's special tokens and chat template. This may download the model."""
    facts = await service_of(request).model(model).describe()
    result = TokenizerInfo(
        bos_token=facts.named_tokens.get("bos_token"),
        eos_token=facts.named_tokens.get("eos_token"),
        pad_token=facts.named_tokens.get("pad_token"),
        unk_token=facts.named_tokens.get("unk_token"),
        chat_template=facts.chat_template,
        model_max_length=facts.context_window,
    )
    return json_response(result)


def _tokenized(tokens: Tokens) -> Json:
    """The content of a `Tokenized`."""
    pieces = {id_: _token_piece(id_, content) for id_, content in (tokens.pieces or {}).items()}
    shown = (pieces.get(token, token) for token in tokens.ids)
    return {"tokens": shown, "count": len(tokens.ids), "max_model_len": tokens.context_window}


def _token_piece(token: int, content: bytes) -> Json:
    try:
        return {"id": token, "piece": content.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(content)}


def _tokenize_field(body: TokenizeBody, path: FieldPath) -> FieldPath:
    return ("content",) if path[0] == "prompts" and "content" in body else field_name(body, path)


def _tokenize_command(body: TokenizeBody) -> Tokenize:
    prompt, content, messages = body.get("prompt"), body.get("content"), body.get("messages")
    if sum(given is not None for given in (prompt, content, messages)) != 1:
        raise BadRequestError("Give either prompt or messages, or llama.cpp's content.", "prompt")
    adds = body.get("add_special_tokens", body.get("add_special"))
    with_pieces = bool(body.get("with_pieces"))
    if messages is None:
        return Tokenize(
            prompt or content or "",
            content is None if adds is None else adds,  # vLLM adds them, and llama.cpp does not.
            parses_control_tokens=body.get("parse_special") is not False,
            with_pieces=with_pieces,
        )
    if adds:
        problem = "In a chat, only the template adds special tokens."
        raise BadRequestError(problem, "add_special_tokens")
    return Tokenize(to_chat(messages, body), with_pieces=with_pieces)
