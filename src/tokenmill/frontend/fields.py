"""The types of the fields that several dialects have in common, beyond the sampling options."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, StrictBool, with_config
from typing_extensions import Required, TypedDict

from tokenmill.contracts.errors import BadRequestError, FieldPath
from tokenmill.contracts.reply_form import ReasoningEffort as ReasoningEffort
from tokenmill.frontend.request import Grammar, JsonSchema, OneOf, OutputFormat, Regex
from tokenmill.frontend.validation import check_nesting, excess_in_json


def _from_json_text(value: object) -> object:
    """MLC LLM takes the schema as a string."""
    if not isinstance(value, str):
        return value
    if excess := excess_in_json(value):
        raise ValueError(f"Input has {excess}")
    try:
        schema = json.loads(value.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"Input should be valid JSON ({error})") from None
    check_nesting(schema, ("the schema",))
    return schema


Schema = dict[str, Any]
SchemaOrText = Annotated[
    Schema, BeforeValidator(_from_json_text, json_schema_input_type=Schema | str)
]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]+$", max_length=128)]
ImageDetail = Literal["auto", "low", "high", "original"]
RequestId = Annotated[str, Field(min_length=1, max_length=256)]

ANY_OBJECT = JsonSchema({"type": "object"})


class FunctionDefinition(TypedDict, total=False):
    name: Required[ToolName]
    description: str | None
    parameters: Schema | None
    strict: StrictBool | None


class CalledFunction(TypedDict, total=False):
    name: Required[str]
    arguments: str | dict[str, Any] | None


class FunctionCall(TypedDict, total=False):
    id: str | None
    function: Required[CalledFunction]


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


def output_format(format: ResponseFormat | None, path: FieldPath) -> OutputFormat | None:
    """`path` is where the client has put `format`."""
    if format is None:
        return None
    kind = format["type"]
    own = "schema" if kind == "json_object" else kind
    for name, value in format.items():
        if name not in ("type", own) and value is not None:
            raise BadRequestError.at((*path, name), f" does not go with the type {kind}.")
    given: Any = format.get(own)
    match kind:
        case "text":
            return None
        case "json_object":
            return ANY_OBJECT if given is None else JsonSchema(given)
        case _ if given is None:
            raise BadRequestError.at((*path, own), " is missing.")
        case "json_schema":
            return JsonSchema(given["schema"])
        case "regex":
            return Regex(given)
        case "choice":
            return OneOf(given)
        case "grammar":
            return Grammar(given)


def response_format_path(format: ResponseFormat | None, rest: FieldPath) -> FieldPath:
    """The client's path for the request's ("format", *rest)."""
    is_named = rest and format is not None and format["type"] == "json_schema"
    return ("response_format", "json_schema", *rest) if is_named else ("response_format", *rest)
