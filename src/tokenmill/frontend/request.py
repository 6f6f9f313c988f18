"""What a caller asks of a model, in our own terms. Every dialect translates its bodies into these.

They are plain data, so they can cross to another process. A dialect has validated the types and
ranges, and the front end checks all that depends on the model.

An error's path starts with the name of a field of the request, of its input or of its options,
as in ("temperature",) or ("tools", 0, "parameters").
"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any, Literal, cast

from tokenmill.contracts.options import GenerationOptions
from tokenmill.text.infill import SourceFile
from tokenmill.text.messages import Message, ToolDefinition


def new_request_id(prefix: str = "request") -> str:
    return f"{prefix}-{uuid.uuid4().hex}"


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: list[str] | None = None
    """The tools that may be called, or None for all."""
    parallel: bool = True


@dataclass(frozen=True)
class Chat:
    """A conversation, which the model's chat template turns into one prompt."""

    messages: list[Message]
    tools: list[ToolDefinition] = field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    template_variables: dict[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False


@dataclass(frozen=True)
class Completions:
    """Prompts that are continued as they are. Each is a text or a list of token ids."""

    prompts: list[str | list[int]]
    echo: bool = False
    """Whether each choice starts with its prompt."""
    add_special_tokens: bool = field(default=True, kw_only=True)
    """Whether a text gets those that its tokenizer adds, such as BOS."""
    suffix: str | None = field(default=None, kw_only=True)
    """With one, the reply is what lies between a prompt and it."""
    files: list[SourceFile] | None = field(default=None, kw_only=True)
    """Other files of the project, for the model to see when it fills in the middle."""

    @property
    def fills_in_middle(self) -> bool:
        return bool(self.suffix) or self.files is not None


@dataclass(frozen=True)
class JsonSchema:
    schema: dict[str, Any]
    strict: bool = True
    """Whether it is refused if it cannot be enforced in full. Otherwise it is enforced in part."""


@dataclass(frozen=True)
class Regex:
    regex: str


@dataclass(frozen=True)
class OneOf:
    choice: list[str]


@dataclass(frozen=True)
class Grammar:
    grammar: str
    """In llama.cpp's GBNF, or in Lark."""


OutputFormat = JsonSchema | Regex | OneOf | Grammar


@dataclass(frozen=True)
class Truncation:
    """Cuts a prompt that is too long, in place of refusing it."""

    most_tokens: int | None = None
    """None keeps as many as leave room for `max_tokens` in the context window."""
    side: Literal["left", "right"] = "left"
    """The end that loses tokens."""


@dataclass(frozen=True)
class Request:
    """A request for text. Choice j of prompt p has the index p * n + j."""

    input: Chat | Completions
    options: GenerationOptions = field(default_factory=GenerationOptions)
    format: OutputFormat | None = None
    n: int = 1
    logprobs: int | None = None
    """How many alternatives each token of the reply lists. None asks for no log probabilities."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    model: str | None = None
    """The name of a LoRA adapter, or of the model itself."""
    cache_salt: str = ""
    """Only requests with the same salt share cached prefixes."""
    context_window: int | None = None
    """Narrows the engine's window for this request's prompt and reply."""
    id: str = field(default_factory=new_request_id)
    truncation: Truncation | None = None
    drops_history: bool = False
    """Whether the oldest messages, or tokens of `context`, go if the prompt is too long."""
    context: list[int] | None = None
    """The tokens of earlier exchanges, ahead of the prompt. With a list, `End` has the next."""
    shows_control_tokens: bool = False
    """Whether the reply's text spells them. The token that ends the reply is never shown."""
    shows_stop_string: bool = False


def options_in(fields: Mapping[str, Any]) -> GenerationOptions:
    """The options that a validated body sets under their declared names."""
    names = GenerationOptions.__annotations__
    given = {name: value for name, value in fields.items() if name in names and value is not None}
    return cast(GenerationOptions, given)


def effort_variables(effort: str | None) -> dict[str, Any]:
    """The template variables that stand for a level of reasoning."""
    if effort is None:
        return {}
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


@dataclass(frozen=True, kw_only=True)
class _EncoderRequest:
    context_window: int | None = None
    """Narrows the engine's window for each input."""
    priority: int = 0
    """A lower number runs sooner. A `Request` has it among its options."""


@dataclass(frozen=True)
class EmbedRequest(_EncoderRequest):
    input: list[str] | list[list[int]]
    truncate: bool = False
    dimensions: int | None = None
    prompt_name: str | None = None
    """Chooses one of the instructions that the model puts ahead of a text."""
    id: str = field(default_factory=lambda: new_request_id("embd"))
    raw_vectors: bool = False
    """Leaves out the normalization that the model or `dimensions` would bring."""


@dataclass(frozen=True)
class RerankRequest(_EncoderRequest):
    query: str
    documents: list[str]
    truncate: bool = False
    max_tokens_per_doc: int | None = None
    raw_scores: bool = False
    id: str = field(default_factory=lambda: new_request_id("rerank"))


@dataclass(frozen=True)
class ClassifyRequest(_EncoderRequest):
    input: list[str | tuple[str, str]]
    truncate: bool = False
    raw_scores: bool = False
    id: str = field(default_factory=lambda: new_request_id("classify"))


@dataclass(frozen=True)
class TokensRequest(_EncoderRequest):
    input: list[str]
    truncate: bool = False
    raw_scores: bool = False
    prompt_name: str | None = None
    id: str = field(default_factory=lambda: new_request_id("pool"))


PoolingRequest = EmbedRequest | RerankRequest | ClassifyRequest | TokensRequest
"""A request for one row of numbers for each input, or for each of its tokens."""


@dataclass(frozen=True)
class TranscriptionRequest:
    """A request for the text of a recording."""

    file: IO[bytes]
    """It must be seekable. To cross to another process, it must be a `BytesIO`."""
    translates: bool = False
    language: str | None = None
    prompt: str = ""
    temperature: float = 0.0
    seed: int = 0
    most_seconds: float | None = None
    """A longer recording is refused."""
    cache_salt: str = ""
    priority: int = 0
    id: str = field(default_factory=lambda: new_request_id("transcription"))
