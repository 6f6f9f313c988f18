"""The shapes of `response_format`, `tools` and `tool_choice`."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, StrictBool, with_config
from typing_extensions import Required, TypedDict

from tokenmill.api import limits
from tokenmill.api.validation import check_nesting


def _from_json_text(value: object) -> object:
    """MLC LLM takes the schema as a string."""
    if not isinstance(value, str):
        return value
    try:
        schema = json.loads(value.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"Input should be valid JSON ({error})") from None
    check_nesting(schema, "the schema")
    return schema


Schema = dict[str, Any]
SchemaOrText = Annotated[
    Schema, BeforeValidator(_from_json_text, json_schema_input_type=Schema | str)
]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]+$", max_length=128)]


class NamedSchema(TypedDict, total=False):
    name: str | None
    description: str | None
    strict: StrictBool | None
    schema: Required[Schema]


@with_config(ConfigDict(extra="forbid"))
class ResponseFormat(TypedDict, total=False):
    type: Required[Literal["text", "json_object", "json_schema", "regex", "choice", "grammar"]]
    schema: SchemaOrText | None
    json_schema: NamedSchema | None
    regex: str | None
    choice: Annotated[list[str], Field(min_length=1)] | None
    grammar: str | None


class FunctionDefinition(TypedDict, total=False):
    name: Required[ToolName]
    description: str | None
    parameters: Schema | None
    strict: StrictBool | None


class ToolDefinition(TypedDict):
    type: Literal["function"]
    function: FunctionDefinition


class FunctionName(TypedDict):
    name: str


class NamedTool(TypedDict):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(TypedDict):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(min_length=1)]


class AllowedToolsChoice(TypedDict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


Tools = Annotated[list[ToolDefinition], Field(max_length=limits.MAX_TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | NamedTool | AllowedToolsChoice
