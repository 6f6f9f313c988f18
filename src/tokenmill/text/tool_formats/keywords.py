"""For formats that write each argument by itself, and not all as one JSON object."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.reply_form import Tool
from tokenmill.text.grammar.lark import Lark
from tokenmill.text.grammar.schema_walk import OPTIONS_KEY, Schema, walk

logger = logging.getLogger(__name__)

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
"""With their spellings in JSON."""
# These relate the arguments to one another, which a list of separate ones cannot do.
_JOINT_KEYWORDS = {
    *("$ref", "allOf", "anyOf", "oneOf", "const", "enum"),
    *("minProperties", "maxProperties", "patternProperties"),
}
_WHOLE = "#/$defs/whole"


@dataclass(frozen=True)
class Argument:
    name: str
    is_required: bool
    schema: Schema
    """As it was declared."""
    standalone: Schema
    """The same, with whatever it refers to."""


def arguments_of(tool: Tool) -> list[Argument]:
    whole = dict(tool.parameters)
    options = whole.pop(OPTIONS_KEY, {})
    whole = json.loads(json.dumps(whole))
    for _, node in walk(whole):
        if str(node.get("$ref")).startswith("#"):
            node["$ref"] = _WHOLE + node["$ref"][1:]
    required = whole.get("required", [])
    properties = whole.setdefault("properties", {})
    for name in required:
        properties.setdefault(name, whole.get("additionalProperties", True))

    arguments = []
    for name, schema in properties.items():
        if schema is not False:
            schema = {} if schema is True else schema
            refers = any("$ref" in node for _, node in walk(schema))
            shared = {"$defs": {"whole": whole}} if refers else {}
            standalone = schema | shared | {OPTIONS_KEY: options}
            arguments.append(Argument(name, name in required, schema, standalone))
    return arguments


def plain_types(schema: Any) -> set[str]:
    """The types of a schema that says nothing else; otherwise none."""
    if not isinstance(schema, dict):
        return set()
    keywords = schema.keys() - ANNOTATIONS
    if keywords == {"type"}:
        return {schema["type"]} if isinstance(schema["type"], str) else set(schema["type"])
    if keywords == {"anyOf"} and all(types := [plain_types(s) for s in schema["anyOf"]]):
        return set().union(*types)
    return set()


def arguments_grammar(
    lark: Lark, tool: Tool, write: Callable[[Argument], str], separator: str
) -> str:
    """The arguments in their declared order. Optional ones may be left out."""
    for keyword in sorted(tool.parameters.keys() & _JOINT_KEYWORDS):
        message = (
            f"The parameters of {tool.name} cannot be enforced in this model's tool format: "
            f"at #, keyword {keyword!r}."
        )
        if tool.is_strict:
            raise BadRequestError(message, "tools")
        logger.warning(message)
    first = rest = '""'
    for argument in reversed(arguments_of(tool)):
        own = lark.rule(write(argument))
        if argument.is_required:
            first, rest = lark.rule(f"{own} {rest}"), lark.rule(f"{separator} {own} {rest}")
        else:
            first = lark.rule(f"{own} {rest} | {first}")
            rest = lark.rule(f"({separator} {own})? {rest}")
    return first


def json_key(name: str, is_first: bool) -> str:
    return f"{'' if is_first else ', '}{json.dumps(name, ensure_ascii=False)}: "
