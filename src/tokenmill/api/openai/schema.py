"""The arguments of the Python calls, which are also the bodies of the server's OpenAI routes.

None always means the default. `contracts/options.py` declares the sampling options.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StrictBool,
    Tag,
    WrapValidator,
    with_config,
)
from typing_extensions import Required, TypedDict

from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.options import (
    PLAIN_IDS,
    Count,
    GenerationOptions,
    Integer,
    NumChoices,
    Priority,
    TokenIds,
    TopLogprobs,
)
from tokenmill.frontend.fields import (
    CalledFunction,
    FunctionCall,
    FunctionDefinition,
    ImageDetail,
    ReasoningEffort,
    RequestId,
    ResponseFormat,
    ToolName,
)
from tokenmill.frontend.validation import validate
from tokenmill.text.messages import Role

Body = TypeVar("Body")


def parse(kind: type[Body], arguments: Mapping[str, Any]) -> Body:
    """Check and convert. Keys in `extra_body` count as arguments, and unknown ones are errors."""
    arguments = with_extra_body(arguments)
    for name in arguments:
        if name not in kind.__annotations__:
            raise BadRequestError.at(name, " is not a known argument.")
    return validate(kind, arguments)


def with_extra_body(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    extra = arguments.get("extra_body")
    if not isinstance(extra, Mapping):
        return arguments
    return without_debug_config({**arguments, **extra})


def without_debug_config(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """MLC LLM's clients send `ignore_eos` within `debug_config`, whose other keys are refused."""
    plain = dict(arguments)
    debug = plain.pop("debug_config", None) or {}
    if not isinstance(debug, Mapping):
        raise BadRequestError.at("debug_config", " must be an object.")
    harmless = {"grammar_execution_mode": "jump_forward"}
    for name, value in debug.items():
        if name == "ignore_eos":
            plain[name] = value
        elif value and value != harmless.get(name):
            raise BadRequestError.at("debug_config", f".{name} is not supported.")
    return plain


# Messages


class TextPart(TypedDict):
    type: Literal["text", "input_text", "output_text"]
    text: str


class ImageUrl(TypedDict, total=False):
    url: Required[str]
    detail: ImageDetail | None


class ImagePart(TypedDict):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class RefusalPart(TypedDict):
    type: Literal["refusal"]
    refusal: str


class ThinkingPart(TypedDict):
    type: Literal["thinking"]
    thinking: str


class File(TypedDict, total=False):
    filename: str | None
    file_data: str | None


class FilePart(TypedDict):
    type: Literal["file"]
    file: File


def _text_or_part(value: object, validate: Callable[[object], object]) -> object:
    """vLLM takes a string for a part of text. It stays a string, which takes far less memory."""
    return value if isinstance(value, str) else validate(value)


Part = TextPart | ImagePart | RefusalPart | ThinkingPart | FilePart
_AnyPart = Annotated[Part, Field(discriminator="type"), WrapValidator(_text_or_part)]


def _tool_kind(value: object) -> str:
    is_custom = isinstance(value, Mapping) and value.get("type") == "custom"
    return "custom tool" if is_custom else "function tool"


class CalledCustom(TypedDict):
    name: str
    input: str


class CustomCall(TypedDict, total=False):
    id: str | None
    custom: Required[CalledCustom]


CallParam = Annotated[
    Annotated[FunctionCall, Tag("function tool")] | Annotated[CustomCall, Tag("custom tool")],
    Discriminator(_tool_kind),
]


@with_config(ConfigDict(extra="allow"))
class MessageParam(TypedDict, total=False):
    role: Required[Literal[Role, "function"]]
    content: list[_AnyPart] | str | None
    refusal: str | None
    reasoning_content: str | None
    reasoning: str | None
    tool_calls: list[CallParam] | None
    function_call: CalledFunction | None
    tool_call_id: str | None


def _as_mapping(value: object) -> object:
    """Lets a reply's message go back into the history as it is."""
    return value.model_dump() if isinstance(value, BaseModel) else value


def _require_content(message: MessageParam) -> MessageParam:
    if "content" not in message and message["role"] != "assistant":
        raise ValueError(f"a {message['role']} message needs content")
    return message


Conversation = Annotated[
    list[Annotated[MessageParam, BeforeValidator(_as_mapping), AfterValidator(_require_content)]],
    Field(min_length=1, max_length=limits.MAX_MESSAGES),
]
Messages = Sequence[Mapping[str, Any] | BaseModel]
"""What a Python caller may pass for a `Conversation`."""


# Tools


class FunctionTool(TypedDict, total=False):
    type: Literal["function"]
    function: Required[FunctionDefinition]


class CustomGrammar(TypedDict, total=False):
    definition: Required[str]
    syntax: str | None


class CustomFormat(TypedDict, total=False):
    grammar: CustomGrammar | None


class CustomDefinition(TypedDict, total=False):
    name: Required[ToolName]
    description: str | None
    format: CustomFormat | None


class CustomTool(TypedDict):
    type: Literal["custom"]
    custom: CustomDefinition


ToolParam = Annotated[
    Annotated[FunctionTool, Tag("function tool")] | Annotated[CustomTool, Tag("custom tool")],
    Discriminator(_tool_kind),
]


class FunctionName(TypedDict):
    name: str


class NamedFunction(TypedDict, total=False):
    type: Literal["function"]
    function: Required[FunctionName]


class NamedCustom(TypedDict):
    type: Literal["custom"]
    custom: FunctionName


NamedTool = NamedFunction | NamedCustom


class AllowedTools(TypedDict):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(min_length=1)]


class AllowedToolsChoice(TypedDict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


Tools = Annotated[list[ToolParam], Field(max_length=limits.MAX_TOOLS)]
ToolChoiceParam = Literal["none", "auto", "required"] | NamedTool | AllowedToolsChoice


# Chat completions and plain completions


@with_config(ConfigDict(extra="forbid"))
class StreamOptions(TypedDict, total=False):
    include_usage: StrictBool | None


class RequestOptions(GenerationOptions, total=False):
    """What both kinds of completions take."""

    model: str | None
    n: NumChoices | None
    prompt_logprobs: TopLogprobs | None
    stream_options: StreamOptions | None
    response_format: ResponseFormat | None
    cache_salt: str | None
    user: str | None
    request_id: RequestId | None
    skip_special_tokens: StrictBool | None
    include_stop_str_in_output: StrictBool | None
    truncate_prompt_tokens: Annotated[Count, Field(ge=1)] | Literal[-1] | None
    truncation_side: Literal["left", "right"] | None
    extra_body: Mapping[str, Any] | None


class TemplateOptions(TypedDict, total=False):
    """What shapes a chat's prompt, beside its messages."""

    tools: Tools | None
    chat_template_kwargs: dict[str, Any] | None
    continue_final_message: StrictBool | None


class ChatOptions(RequestOptions, TemplateOptions, total=False):
    max_completion_tokens: Count | None
    logprobs: StrictBool | None
    top_logprobs: TopLogprobs | None
    tool_choice: ToolChoiceParam | None
    reasoning_effort: ReasoningEffort | None
    parallel_tool_calls: StrictBool | None
    include_reasoning: StrictBool | None
    functions: Annotated[list[FunctionDefinition], Field(max_length=limits.MAX_TOOLS)] | None
    function_call: Literal["none", "auto"] | FunctionName | None


class ChatBody(ChatOptions, total=False):
    messages: Required[Conversation]
    stream: StrictBool | None


class CompletionOptions(RequestOptions, total=False):
    logprobs: TopLogprobs | None
    echo: StrictBool | None
    add_special_tokens: StrictBool | None
    suffix: str | None
    best_of: Literal[1] | None


PromptParam = str | TokenIds | list[str] | list[TokenIds]


class CompletionBody(CompletionOptions, total=False):
    prompt: Required[PromptParam]
    stream: StrictBool | None


# Embedding, reranking and classifying

_Positive = Annotated[Count, Field(ge=1)]
_SEVERAL = Field(min_length=1, max_length=limits.MAX_INPUTS)


class PoolingOptions(TypedDict, total=False):
    model: str | None
    truncate: StrictBool | None
    priority: Priority | None
    user: str | None


class EmbeddingOptions(PoolingOptions, total=False):
    encoding_format: Literal["float", "base64"] | None
    dimensions: _Positive | None
    prompt_name: str | None


EmbeddingInput = (
    str
    | Annotated[list[str], _SEVERAL]
    | Annotated[list[TokenIds], _SEVERAL]
    | Annotated[list[Integer], Field(min_length=1), PLAIN_IDS]
)


class EmbeddingBody(EmbeddingOptions, total=False):
    input: Required[EmbeddingInput]


class Document(TypedDict):
    text: str


class RerankOptions(PoolingOptions, total=False):
    top_n: _Positive | None
    return_documents: StrictBool | None
    max_tokens_per_doc: _Positive | None
    raw_scores: StrictBool | None


class RerankBody(RerankOptions, total=False):
    query: Required[str]
    documents: Required[Annotated[list[str | Document], _SEVERAL]]


class ClassifyOptions(PoolingOptions, total=False):
    raw_scores: StrictBool | None


ClassifyInput = str | Annotated[list[str | tuple[str, str]], _SEVERAL]


class ClassifyBody(ClassifyOptions, total=False):
    input: Required[ClassifyInput]


class EncodeOptions(ClassifyOptions, total=False):
    encoding_format: Literal["float", "base64"] | None
    prompt_name: str | None


EncodeInput = str | Annotated[list[str], _SEVERAL]


class EncodeBody(EncodeOptions, total=False):
    input: Required[EncodeInput]
