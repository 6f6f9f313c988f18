"""The fields of a request for a message."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool
from typing_extensions import Required, TypedDict

from tokenmill.contracts import limits
from tokenmill.contracts.options import BudgetMessage, Count, Priority, SamplingOptions, Stops
from tokenmill.frontend.fields import ReasoningEffort, Schema, ToolName

_BY_TYPE = Field(discriminator="type")


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class EncodedSource(TypedDict):
    type: Literal["base64"]
    media_type: str
    data: str


class UrlSource(TypedDict):
    type: Literal["url"]
    url: str


class FileSource(TypedDict):
    type: Literal["file"]


class ImageBlock(TypedDict):
    type: Literal["image"]
    source: Annotated[EncodedSource | UrlSource | FileSource, _BY_TYPE]


class TextSource(TypedDict):
    type: Literal["text"]
    data: str


class BlocksSource(TypedDict):
    type: Literal["content"]
    content: list[Annotated[TextBlock | ImageBlock, _BY_TYPE]] | str


DocumentSource = TextSource | BlocksSource | EncodedSource | UrlSource | FileSource


class DocumentBlock(TypedDict, total=False):
    type: Required[Literal["document"]]
    source: Required[Annotated[DocumentSource, _BY_TYPE]]
    title: str | None
    context: str | None


class SearchResultBlock(TypedDict):
    type: Literal["search_result"]
    title: str
    source: str
    content: list[TextBlock]


class BrowserStateBlock(TypedDict, total=False):
    type: Required[Literal["browser_state"]]
    tabs: Required[list[Any]]
    state_changes: list[Any] | None


class ToolReferenceBlock(TypedDict):
    type: Literal["tool_reference"]
    tool_name: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: dict[str, Any]


Shown = (
    TextBlock
    | ImageBlock
    | DocumentBlock
    | SearchResultBlock
    | BrowserStateBlock
    | ToolReferenceBlock
)


class ToolResultBlock(TypedDict, total=False):
    type: Required[Literal["tool_result"]]
    tool_use_id: Required[str]
    content: list[Annotated[Shown, _BY_TYPE]] | str | None
    is_error: StrictBool | None


class HostedResultBlock(TypedDict, total=False):
    """The result of a tool that Anthropic has run, within the assistant's turn."""

    type: Required[
        Literal[
            "advisor_tool_result",
            "bash_code_execution_tool_result",
            "code_execution_tool_result",
            "mcp_tool_result",
            "text_editor_code_execution_tool_result",
            "tool_search_tool_result",
            "web_fetch_tool_result",
            "web_search_tool_result",
        ]
    ]
    tool_use_id: Required[str]
    content: Any
    is_error: StrictBool | None


class CompactionBlock(TypedDict, total=False):
    type: Required[Literal["compaction"]]
    content: str | None


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str


class OpaqueBlock(TypedDict):
    type: Literal["redacted_thinking", "fallback", "mcp_tool_listing"]


ToolBlock = ToolUseBlock | ToolResultBlock | HostedResultBlock
Block = Shown | ToolBlock | ThinkingBlock | CompactionBlock | OpaqueBlock


class Turn(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: list[Annotated[Block, _BY_TYPE]] | str


class ToolDescription(TypedDict, total=False):
    type: str | None
    name: ToolName
    description: str | None
    input_schema: Schema | None
    strict: StrictBool | None


class ToolPolicy(TypedDict, total=False):
    type: Required[Literal["auto", "any", "tool", "none"]]
    name: str | None
    disable_parallel_tool_use: StrictBool | None


class ThinkingPolicy(TypedDict, total=False):
    type: Required[Literal["enabled", "adaptive", "between_tools", "disabled"]]
    budget_tokens: Count | None


class OutputFormat(TypedDict):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(TypedDict, total=False):
    format: OutputFormat | None
    effort: ReasoningEffort | None


class CountBody(TypedDict, total=False):
    model: str | None
    messages: Required[Annotated[list[Turn], Field(min_length=1, max_length=limits.MAX_MESSAGES)]]
    system: list[TextBlock] | str | None
    tools: Annotated[list[ToolDescription], Field(max_length=limits.MAX_TOOLS)] | None
    tool_choice: ToolPolicy | None
    thinking: ThinkingPolicy | None
    output_config: OutputConfig | None
    output_format: OutputFormat | None
    chat_template_kwargs: dict[str, Any] | None


class MessageBody(CountBody, SamplingOptions, total=False):
    max_tokens: Count | None
    stop_sequences: Stops | None
    stream: StrictBool | None
    seed: int | None
    reasoning_budget_message: BudgetMessage | None
    cache_salt: str | None
    priority: Priority | None
    metadata: dict[str, Any] | None
