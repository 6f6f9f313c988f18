"""A model's tokenizer, as the routes offer it."""

from pydantic import BaseModel, StrictBool
from typing_extensions import Required, TypedDict

from tokenmill.api.async_engine import AsyncEngine
from tokenmill.api.call import check_text_size
from tokenmill.api.format_options import Tools
from tokenmill.api.options import Conversation, TokenId
from tokenmill.api.validation import validate
from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.bodies import Json
from tokenmill.text.messages import text_length


class TokenizeRequest(TypedDict, total=False):
    model: str | None
    prompt: str | None
    add_special_tokens: StrictBool | None
    messages: Conversation | None
    tools: Tools | None
    chat_template_kwargs: Json | None
    continue_final_message: StrictBool | None


class Tokenized(BaseModel):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeRequest(TypedDict, total=False):
    model: str | None
    tokens: Required[list[TokenId]]


class Detokenized(BaseModel):
    prompt: str


def tokenize(engine: AsyncEngine, fields: Json) -> Tokenized:
    tokens = _tokens(engine, validate(TokenizeRequest, fields))
    window = engine.max_input_sequence_length
    return Tokenized(tokens=tokens, count=len(tokens), max_model_len=window)


def _tokens(engine: AsyncEngine, options: TokenizeRequest) -> list[int]:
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
    return engine.conv_template.encode(
        messages,
        options.get("chat_template_kwargs"),
        options.get("tools") or (),
        bool(options.get("continue_final_message")),
        options.get("model") if options.get("model") in engine.adapters else None,
    )


def detokenize(engine: AsyncEngine, fields: Json) -> Detokenized:
    tokens = validate(DetokenizeRequest, fields)["tokens"]
    for token in set(tokens):
        if not engine.tokenizer.has(token):
            raise BadRequestError(f"tokens: the tokenizer has no token {token}.", "tokens")
    return Detokenized(prompt=engine.tokenizer.decode(tokens, skip_special_tokens=False))
