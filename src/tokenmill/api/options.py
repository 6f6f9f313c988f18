"""The arguments of the generation calls, and their ranges. None always means the default."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    StrictBool,
    with_config,
)
from typing_extensions import Required, TypedDict

from tokenmill.api import limits
from tokenmill.api.format_options import ResponseFormat, ToolChoice, Tools
from tokenmill.api.validation import validate
from tokenmill.contracts.errors import BadRequestError


def _refuse_non_numbers(value: object) -> object:
    """Strict mode would also refuse NumPy's numbers, and 2.0 for a count."""
    if isinstance(value, bool | str):
        raise ValueError("Input should be a number")
    return value


def _as_mapping(value: object) -> object:
    """Lets a reply's message go back into the history as it is."""
    return value.model_dump() if isinstance(value, BaseModel) else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _require_content(message: "Message") -> "Message":
    if message.get("function_call"):
        raise ValueError("function_call is not supported; use tool_calls")
    if "content" not in message and message["role"] != "assistant":
        raise ValueError(f"a {message['role']} message needs content")
    return message


_Numeric = BeforeValidator(_refuse_non_numbers)
Count = Annotated[int, Field(ge=0), _Numeric]
Probability = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False), _Numeric]
Penalty = Annotated[float, Field(ge=-2, le=2, allow_inf_nan=False), _Numeric]
Bias = Annotated[float, Field(ge=-100, le=100, allow_inf_nan=False), _Numeric]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS), _Numeric]
TokenId = Annotated[int, _Numeric]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
_StopList = Annotated[list[Stop], Field(max_length=limits.MAX_STOPS)]
Stops = Annotated[
    list[Stop] | str,
    GetPydanticSchema(lambda _, handler: handler(_StopList)),
    BeforeValidator(_as_list, json_schema_input_type=_StopList | Stop),
]
"""Callers may give one string; `parse` always returns a list."""


class ModelDefaults(TypedDict, total=False):
    """The options whose defaults come from the model's generation config."""

    temperature: Annotated[float, Field(ge=0, le=1e6, allow_inf_nan=False), _Numeric] | None
    top_p: Probability | None
    top_k: Annotated[int, Field(ge=-1), _Numeric] | None
    min_p: Probability | None
    frequency_penalty: Penalty | None
    presence_penalty: Penalty | None
    repetition_penalty: (
        Annotated[float, Field(ge=1e-3, le=1e3, allow_inf_nan=False), _Numeric] | None
    )


@with_config(ConfigDict(extra="forbid"))
class StreamOptions(TypedDict, total=False):
    include_usage: StrictBool | None


class CommonOptions(ModelDefaults, total=False):
    model: str | None
    max_tokens: Count | None
    min_tokens: Count | None
    repeat_last_n: Annotated[int, Field(ge=-1), _Numeric] | None
    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES), _Numeric] | None
    seed: Annotated[int, _Numeric] | None
    stop: Stops | None
    stop_token_ids: Annotated[list[TokenId], Field(max_length=limits.MAX_STOPS)] | None
    logit_bias: Annotated[Mapping[int, Bias], Field(max_length=limits.MAX_LOGIT_BIASES)] | None
    ignore_eos: StrictBool | None
    prompt_logprobs: TopLogprobs | None
    stream_options: StreamOptions | None
    response_format: ResponseFormat | None
    cache_salt: str | None
    user: str | None
    request_id: Annotated[str, Field(min_length=1, max_length=256)] | None
    extra_body: Mapping[str, Any] | None


@with_config(ConfigDict(extra="forbid"))
class ServedDefaults(ModelDefaults, total=False):
    """What a server lays over the model's defaults, and under a request's options."""

    max_tokens: Annotated[Count, Field(ge=1)] | None
    min_tokens: Count | None
    seed: Annotated[int, _Numeric] | None
    stop: Stops | None
    stop_token_ids: list[Count | list[Count]] | None
    chat_template_kwargs: dict[str, Any] | None


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ImageUrl(TypedDict, total=False):
    url: Required[str]
    detail: Literal["auto", "low", "high", "original"] | None


class ImagePart(TypedDict):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class RefusalPart(TypedDict):
    type: Literal["refusal"]
    refusal: str


class CalledFunction(TypedDict, total=False):
    name: Required[str]
    arguments: str | dict[str, Any] | None


class EarlierCall(TypedDict, total=False):
    id: str | None
    function: Required[CalledFunction]


@with_config(ConfigDict(extra="allow"))
class Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: (
        list[Annotated[TextPart | ImagePart | RefusalPart, Field(discriminator="type")]]
        | str
        | None
    )
    refusal: str | None
    reasoning_content: str | None
    reasoning: str | None
    tool_calls: list[EarlierCall] | None
    tool_call_id: str | None


Conversation = Annotated[
    list[Annotated[Message, BeforeValidator(_as_mapping), AfterValidator(_require_content)]],
    Field(min_length=1, max_length=limits.MAX_MESSAGES),
]
Messages = Sequence[Mapping[str, Any] | BaseModel]


class ChatOptions(CommonOptions, total=False):
    max_completion_tokens: Count | None
    logprobs: StrictBool | None
    top_logprobs: TopLogprobs | None
    tools: Tools | None
    tool_choice: ToolChoice | None
    reasoning_effort: ReasoningEffort | None
    parallel_tool_calls: StrictBool | None
    chat_template_kwargs: dict[str, Any] | None
    continue_final_message: StrictBool | None


class ChatRequest(ChatOptions, total=False):
    messages: Required[Conversation]
    stream: StrictBool | None


class CompletionOptions(CommonOptions, total=False):
    logprobs: TopLogprobs | None
    echo: StrictBool | None
    suffix: str | None
    best_of: Literal[1] | None


Prompt = str | list[TokenId] | list[str] | list[list[TokenId]]


class CompletionRequest(CompletionOptions, total=False):
    prompt: Required[Prompt]
    stream: StrictBool | None


Options = TypeVar("Options")


def parse(kind: type[Options], values: Mapping[str, Any]) -> Options:
    """Check and convert. Keys in `extra_body` count as arguments, and unknown ones are errors."""
    values = with_extra_body(values)
    for name in values:
        if name not in kind.__annotations__:
            raise BadRequestError(f"{name} is not a known argument.", name)
    return validate(kind, values)


def with_extra_body(values: Mapping[str, Any]) -> Mapping[str, Any]:
    extra = values.get("extra_body")
    if not isinstance(extra, Mapping):
        return values
    merged = {**values, **extra}
    debug = merged.pop("debug_config", None) or {}
    if not isinstance(debug, Mapping):
        raise BadRequestError("debug_config must be an object.", "debug_config")
    harmless = {"grammar_execution_mode": "jump_forward"}
    for name, value in debug.items():
        if name == "ignore_eos":
            merged[name] = value
        elif value and value != harmless.get(name):
            raise BadRequestError(f"debug_config.{name} is not supported.", "debug_config")
    return merged
