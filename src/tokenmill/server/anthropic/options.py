"""The fields of a request for a message."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool
from typing_extensions import Required, TypedDict

from tokenmill.api import limits
from tokenmill.api.format_options import Schema, ToolName
from tokenmill.api.options import Count, ModelDefaults, ReasoningEffort, Stops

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


class ImageBlock(TypedDict):
    type: Literal["image"]
    source: Annotated[EncodedSource | UrlSource, _BY_TYPE]


class TextSource(TypedDict):
    type: Literal["text"]
    data: str


class DocumentBlock(TypedDict, total=False):
    type: Required[Literal["document"]]
    source: Required[Annotated[TextSource, _BY_TYPE]]
    title: str | None
    context: str | None


class ToolReferenceBlock(TypedDict):
    type: Literal["tool_reference"]
    tool_name: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


Shown = TextBlock | ImageBlock | DocumentBlock | ToolReferenceBlock


class ToolResultBlock(TypedDict, total=False):
    type: Required[Literal["tool_result"]]
    tool_use_id: Required[str]
    content: list[Annotated[Shown, _BY_TYPE]] | str | None
    is_error: StrictBool | None


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str


class RedactedBlock(TypedDict):
    type: Literal["redacted_thinking"]


Block = Shown | ToolUseBlock | ToolResultBlock | ThinkingBlock | RedactedBlock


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
    type: Required[Literal["enabled", "adaptive", "disabled"]]
    budget_tokens: Count | None


class OutputFormat(TypedDict):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(TypedDict, total=False):
    format: OutputFormat | None
    effort: ReasoningEffort | None


class CountRequest(TypedDict, total=False):
    model: str | None
    messages: Required[Annotated[list[Turn], Field(min_length=1, max_length=limits.MAX_MESSAGES)]]
    system: list[TextBlock] | str | None
    tools: Annotated[list[ToolDescription], Field(max_length=limits.MAX_TOOLS)] | None
    tool_choice: ToolPolicy | None
    thinking: ThinkingPolicy | None
    output_config: OutputConfig | None
    output_format: OutputFormat | None


class MessageRequest(CountRequest, ModelDefaults, total=False):
    max_tokens: Count | None
    stop_sequences: Stops | None
    stream: StrictBool | None
    seed: int | None
    cache_salt: str | None
    metadata: dict[str, Any] | None
