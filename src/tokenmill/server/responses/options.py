"""The body of a request for a response."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Discriminator, Field, StrictBool, Tag, with_config
from typing_extensions import Required, TypedDict

from tokenmill.api import limits
from tokenmill.api.options import Count, ModelDefaults, ReasoningEffort, TopLogprobs
from tokenmill.server.bodies import Json


class TextPart(TypedDict, total=False):
    type: Required[Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]]
    text: Required[str]


class ImagePart(TypedDict, total=False):
    type: Required[Literal["input_image"]]
    image_url: Required[str]
    detail: str | None


class MessageItem(TypedDict, total=False):
    type: Literal["message"]
    role: Required[Literal["system", "developer", "user", "assistant"]]
    content: Required[list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | str]


class ReasoningItem(TypedDict, total=False):
    type: Required[Literal["reasoning"]]
    content: list[TextPart] | None
    summary: list[TextPart] | None


class _CallItem(TypedDict, total=False):
    call_id: Required[str]
    name: Required[str]
    namespace: str | None


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str


class ResultItem(TypedDict):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: list[TextPart] | str


class ItemReference(TypedDict, total=False):
    type: Literal["item_reference"] | None
    id: Required[str]


def kind_of(item: Any) -> str:
    if not isinstance(item, dict):
        return "message"
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    return "function_call_output" if kind == "custom_tool_call_output" else str(kind)


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ItemReference, Tag("item_reference")],
    Discriminator(
        kind_of,
        custom_error_type="item_type",
        custom_error_message="The type should be message, reasoning, item_reference, "
        "function_call, custom_tool_call or the output of either",
    ),
]


@with_config(ConfigDict(extra="allow"))
class ToolFields(TypedDict, total=False):
    type: Required[str]
    name: str
    description: str | None
    parameters: Json | None
    strict: StrictBool | None
    format: Json | None


@with_config(ConfigDict(extra="allow"))
class ResponseTool(ToolFields, total=False):
    tools: list[ToolFields]
    """The members of a namespace."""


class ToolName(TypedDict):
    type: Literal["function", "custom"]
    name: str


class AllowedToolNames(TypedDict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[ToolName]


class TextOptions(TypedDict, total=False):
    format: Json | None
    verbosity: str | None


class ReasoningOptions(TypedDict, total=False):
    effort: ReasoningEffort | None
    summary: Literal["auto", "concise", "detailed"] | None


class ResponseRequest(ModelDefaults, total=False):
    input: Required[Annotated[list[Item], Field(max_length=limits.MAX_MESSAGES)] | str]
    model: str | None
    instructions: str | None
    previous_response_id: str | None
    max_output_tokens: Count | None
    tools: Annotated[list[ResponseTool], Field(max_length=limits.MAX_TOOLS)] | None
    tool_choice: Literal["none", "auto", "required"] | ToolName | AllowedToolNames | None
    parallel_tool_calls: StrictBool | None
    text: TextOptions | None
    reasoning: ReasoningOptions | None
    include: list[str] | None
    top_logprobs: TopLogprobs | None
    truncation: Literal["auto", "disabled"] | None
    metadata: dict[str, str] | None
    store: StrictBool | None
    stream: StrictBool | None
    user: str | None
    # The engine checks these.
    seed: Any
    stop: Any
    logit_bias: Any
    min_tokens: Any
    ignore_eos: Any
    cache_salt: Any
    chat_template_kwargs: Any
