"""OpenAI's custom tools, which take free text. To a model each is a function of one string."""

import json
import logging
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import pydantic_core

from tokenmill.contracts.errors import BadRequestError
from tokenmill.text.grammar.lark_regex import to_regex
from tokenmill.text.grammar.schema import prepare_schema
from tokenmill.text.grammar.schema_walk import Schema
from tokenmill.text.messages import EarlierCall, InputGrammar, ToolDefinition

logger = logging.getLogger(__name__)

_KEPT_GRAMMARS = 64
_OUTER_ANCHORS = re.compile(r"(\\.)|\A\^|\$\Z")
_INPUT = "input"
_PARAMETERS: Schema = {
    "type": "object",
    "properties": {_INPUT: {"type": "string"}},
    "required": [_INPUT],
    "additionalProperties": False,
}


def custom_tool(
    name: str, description: str | None, format: Mapping[str, Any] | None
) -> ToolDefinition:
    """`format` may have a grammar's `definition` and `syntax`."""
    if not format or not format.get("definition"):
        return ToolDefinition(name, description, _PARAMETERS)
    grammar = InputGrammar(str(format.get("syntax") or "lark"), str(format["definition"]))
    description = f"{description or ''}\nThe input's grammar:\n{grammar.definition}".lstrip()
    return ToolDefinition(name, description, _PARAMETERS, input_grammar=grammar)


@lru_cache(_KEPT_GRAMMARS)
def enforced_parameters(name: str, grammar: InputGrammar) -> Schema | None:
    """A prepared schema with the grammar as a pattern, or None if it cannot be enforced."""
    try:
        text = {"type": "string", "pattern": f"^(?:{_regex(grammar)})$"}
        return prepare_schema(_PARAMETERS | {"properties": {_INPUT: text}}, ("format",))
    except (ValueError, BadRequestError) as cause:
        logger.warning("The grammar of the tool %s is shown, but not enforced: %s", name, cause)
        return None


def has_unenforced_grammar(tool: ToolDefinition) -> bool:
    grammar = tool.input_grammar
    return grammar is not None and enforced_parameters(tool.name, grammar) is None


def _regex(grammar: InputGrammar) -> str:
    if grammar.syntax == "lark":
        return to_regex(grammar.definition)
    if grammar.syntax != "regex":
        raise ValueError("its syntax is neither lark nor regex")
    return _OUTER_ANCHORS.sub(r"\1", grammar.definition)


def custom_call(call_id: str | None, name: str, text: str) -> EarlierCall:
    return EarlierCall(call_id, name, json.dumps({_INPUT: text}))


def custom_input(arguments: str) -> str:
    """The text within a call's arguments, which the token limit may have cut."""
    parsed = pydantic_core.from_json(arguments or "{}", allow_partial="trailing-strings")
    return str(parsed.get(_INPUT, ""))
