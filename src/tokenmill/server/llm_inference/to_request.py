"""From a prediction's body and a model's `prompt_format` to our requests."""

import json
import re
import secrets
from dataclasses import replace

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from tokenmill.api.facts import Use
from tokenmill.catalog.sections import Prediction
from tokenmill.contracts.errors import BadRequestError, FieldPath
from tokenmill.frontend.fields import output_format, response_format_path
from tokenmill.frontend.request import (
    Chat,
    ClassifyRequest,
    Completions,
    EmbedRequest,
    PoolingRequest,
    Request,
    new_request_id,
    options_in,
)
from tokenmill.frontend.validation import validate
from tokenmill.server.llm_inference.schema import PredictBody, Prompt
from tokenmill.text.messages import Image, Message, Role

POOLING_USES = ("embed", "classify", "rerank")

# Stands for the prompt while the format is read as JSON, so that no prompt can break that.
_PLACE = secrets.token_hex(16)
_WORD = re.compile(r"\S+")


@with_config(ConfigDict(extra="allow"))
class _FormatTurn(TypedDict):
    role: Role
    content: str


def to_requests(
    body: PredictBody, settings: Prediction, use: Use
) -> list[Request | PoolingRequest]:
    """One request for each prompt."""
    prompts = body["prompt"] if isinstance(body["prompt"], list) else [body["prompt"]]
    if use == "answer" and len(prompts) == 2:
        prompts = ["\n".join(map(_text_of, prompts))]  # A context and its question.
    if allowed := body.get("allowed_token_ids"):  # Each request reads through all of them.
        body = body | {"allowed_token_ids": list(set(allowed))}
    requests = [_request(body, prompt, settings, use) for prompt in prompts]
    if len(requests) > 1 and "request_id" in body:  # An engine refuses an id that is still running.
        return [replace(one, id=f"{one.id}-{index}") for index, one in enumerate(requests)]
    return requests


def field_name(body: PredictBody, path: FieldPath) -> FieldPath:
    match path:
        case ("prompts" | "messages" | "input", *_):
            return ("prompt",)
        case ("format", *rest):
            return response_format_path(body.get("response_format"), tuple(rest))
    return path


def _request(
    body: PredictBody, prompt: Prompt, settings: Prediction, use: Use
) -> Request | PoolingRequest:
    text, most = _text_of(prompt), settings.max_input_words
    if use != "caption" and most and (words := sum(1 for _ in _WORD.finditer(text))) > most:
        raise BadRequestError.at("prompt", f" has {words} words, and max_input_words is {most}.")
    if use in POOLING_USES:
        kind = EmbedRequest if use == "embed" else ClassifyRequest
        return kind([text], priority=body.get("priority") or 0)
    given = _formatted(prompt, settings.prompt_format, use)
    if isinstance(given, Chat) and body.get("echo"):
        raise BadRequestError.at("echo", " cannot be used with a prompt formatted as a chat.")
    return Request(
        Completions([given], bool(body.get("echo"))) if isinstance(given, str) else given,
        options_in(body),
        format=output_format(body.get("response_format"), ("response_format",)),
        cache_salt=body.get("cache_salt") or "",
        id=body.get("request_id") or new_request_id(),
    )


def _text_of(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else prompt["prompt"]


def _formatted(prompt: Prompt, format: str | None, use: Use) -> Chat | str:
    """As in llm-inference, a bare string is not formatted."""
    text = _text_of(prompt)
    if use == "caption":
        return Chat([Message("user", [Image(text)])])
    if isinstance(prompt, str) or prompt.get("use_prompt_format") is False:
        return text
    if format is None and use == "chat":
        return Chat([Message("user", [text])])
    filled = (format or "{instruction}").format(instruction=_PLACE)
    if (turns := _turns_of(filled)) is None:
        return filled.replace(_PLACE, text)
    return Chat([_message(turn, text) for turn in turns])


def _turns_of(format: str) -> list[_FormatTurn] | None:
    """The messages of a `prompt_format`, or None if it is not a JSON list of them."""
    try:
        turns = json.loads(format, strict=False)
    except ValueError:
        return None
    is_chat = isinstance(turns, list) and all(
        isinstance(turn, dict) and "role" in turn and isinstance(turn.get("content"), str)
        for turn in turns
    )
    if not is_chat:
        return None
    return [validate(_FormatTurn, turn, ("prompt_format", i)) for i, turn in enumerate(turns)]


def _message(turn: _FormatTurn, text: str) -> Message:
    extras = {key: value for key, value in turn.items() if key not in ("role", "content")}
    return Message(turn["role"], [turn["content"].replace(_PLACE, text)], extras=extras)
