"""The body of a request for a response."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Discriminator, Field, StrictBool, Tag, with_config
from typing_extensions import Required, TypedDict

from tokenmill.contracts import limits
from tokenmill.contracts.options import CommonOptions, Count, TokenOptions, TopLogprobs
from tokenmill.frontend.fields import ImageDetail, ReasoningEffort
from tokenmill.server.bodies import Json

# The items of the tools that OpenAI defines. A history has them if it began on its servers.
BUILT_IN_CALLS = frozenset(
    f"{tool}_call"
    for tool in (
        *("web_search", "file_search", "code_interpreter", "image_generation", "mcp"),
        *("apply_patch", "clock", "computer", "local_shell", "shell", "tool_search"),
    )
)
BUILT_IN_OUTPUTS = frozenset({"tool_search_output", *(f"{call}_output" for call in BUILT_IN_CALLS)})
NOTICES = frozenset(
    {"mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "reasoning_deadline"}
)
"""Items that only OpenAI's servers act on."""
WITH_TOOLS = ("additional_tools", "tool_search_output")


class TextPart(TypedDict, total=False):
    type: Required[Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]]
    text: Required[str]


class ImagePart(TypedDict, total=False):
    type: Required[Literal["input_image"]]
    image_url: str | None
    detail: ImageDetail | None


class FilePart(TypedDict, total=False):
    type: Required[Literal["input_file", "input_audio"]]
    filename: str | None
    file_data: str | None


class RefusalPart(TypedDict):
    type: Literal["refusal"]
    refusal: str


Content = (
    list[Annotated[TextPart | ImagePart | FilePart | RefusalPart, Field(discriminator="type")]]
    | str
)


class MessageItem(TypedDict, total=False):
    type: Literal["message"]
    role: Required[Literal["system", "developer", "user", "assistant"]]
    content: Required[Content]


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


class ResultItem(TypedDict, total=False):
    type: Required[Literal["function_call_output", "custom_tool_call_output"]]
    call_id: str | None
    output: Required[Content]


@with_config(ConfigDict(extra="allow"))
class BuiltInItem(TypedDict, total=False):
    type: Required[str]
    name: str | None


class TimeItem(TypedDict):
    type: Literal["current_time_reminder"]
    current_time: str


class ItemReference(TypedDict, total=False):
    type: Literal["item_reference"] | None
    id: Required[str]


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


class ToolsItem(TypedDict, total=False):
    """Tools that the model gets from here on, beside the body's."""

    type: Required[Literal["additional_tools", "tool_search_output"]]
    call_id: str | None
    tools: Required[Annotated[list[ResponseTool], Field(max_length=limits.MAX_TOOLS)]]


def kind_of(item: Any) -> str:
    if not isinstance(item, dict):
        return "message"
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    return "function_call_output" if kind == "custom_tool_call_output" else str(kind)


def _tag_of(item: Any) -> str:
    if (kind := kind_of(item)) in WITH_TOOLS:
        return "with tools"
    return "built in" if kind in BUILT_IN_CALLS | BUILT_IN_OUTPUTS | NOTICES else kind


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ItemReference, Tag("item_reference")]
    | Annotated[TimeItem, Tag("current_time_reminder")]
    | Annotated[ToolsItem, Tag("with tools")]
    | Annotated[BuiltInItem, Tag("built in")],
    Discriminator(
        _tag_of,
        custom_error_type="item_type",
        custom_error_message="The type should be message, reasoning, item_reference, "
        "or that of a tool's call or output",
    ),
]


class ChosenTool(TypedDict):
    type: Literal["function", "custom"]
    name: str


class AllowedToolNames(TypedDict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[ChosenTool], Field(min_length=1)]


class TextOptions(TypedDict, total=False):
    format: Json | None
    verbosity: str | None


class ReasoningOptions(TypedDict, total=False):
    effort: ReasoningEffort | None
    summary: Literal["auto", "concise", "detailed"] | None


class ResponseBody(CommonOptions, TokenOptions, total=False):
    input: Required[Annotated[list[Item], Field(max_length=limits.MAX_MESSAGES)] | str]
    model: str | None
    instructions: str | None
    previous_response_id: str | None
    max_output_tokens: Count | None
    tools: Annotated[list[ResponseTool], Field(max_length=limits.MAX_TOOLS)] | None
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[ChosenTool | AllowedToolNames, Field(discriminator="type")]
        | None
    )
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
    cache_salt: str | None
    chat_template_kwargs: Json | None
