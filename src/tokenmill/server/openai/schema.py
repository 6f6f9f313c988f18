"""The bodies and replies of the routes that have no Python call."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field, StrictBool, StrictInt, StrictStr
from typing_extensions import Required, TypedDict

from tokenmill.api.openai.schema import (
    CompletionBody,
    CompletionOptions,
    Conversation,
    PromptParam,
    TemplateOptions,
)
from tokenmill.contracts.options import PLAIN_IDS, Count, Integer, TokenIds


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


class TokenizeBody(TemplateOptions, total=False):
    model: str | None
    prompt: str | None
    add_special_tokens: StrictBool | None
    messages: Conversation | None
    content: str | Annotated[list[StrictInt | StrictStr], PLAIN_IDS] | None
    """llama.cpp's field for the text, which the next three go with."""
    add_special: StrictBool | None
    parse_special: StrictBool | None
    with_pieces: StrictBool | None


class TokenPiece(BaseModel):
    id: int
    piece: str | list[int]
    """Its bytes, if they are not whole characters."""


class Tokenized(BaseModel):
    tokens: list[int] | list[TokenPiece]
    count: int
    max_model_len: int


class DetokenizeBody(TypedDict, total=False):
    model: str | None
    tokens: Required[TokenIds]


class Detokenized(BaseModel):
    prompt: str
    content: str
    """The same, under llama.cpp's name."""


class TokenizerInfo(BaseModel):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None
    model_max_length: int


Position = Annotated[
    Integer, Field(description="In the prompt. A negative one counts from its end.")
]


class PrepRecvBody(CompletionBody, total=False):
    end: Required[Position]


class PrepRecvReply(TypedDict):
    kv_append_metadata: str
    prefix_matched_length: int


class RemoteSendBody(CompletionOptions, total=False):
    kv_addr_info: Required[str]
    begin: Required[Count]
    end: Required[Position]
    prompt: PromptParam
    recv_rank: Count
    """MLC LLM finds the decoder by it. Here `kv_addr_info` has the address."""
    stream: StrictBool | None


class StartGenerateBody(CompletionBody, total=False):
    begin: Required[Position]
