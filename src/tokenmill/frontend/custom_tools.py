"""OpenAI's custom tools, which take free text. To a model each is a function of one string."""

import json

import pydantic_core

from tokenmill.text.messages import EarlierCall, ToolDefinition

_INPUT = "input"
_PARAMETERS = {
    "type": "object",
    "properties": {_INPUT: {"type": "string"}},
    "required": [_INPUT],
    "additionalProperties": False,
}


def custom_tool(name: str, description: str | None, grammar: object) -> ToolDefinition:
    """The input's grammar is shown to the model, but not enforced."""
    if grammar:
        description = f"{description or ''}\nThe input's grammar:\n{grammar}".lstrip()
    return ToolDefinition(name, description, _PARAMETERS)


def custom_call(call_id: str | None, name: str, text: str) -> EarlierCall:
    return EarlierCall(call_id, name, json.dumps({_INPUT: text}))


def custom_input(arguments: str) -> str:
    """The text within a call's arguments, which the token limit may have cut."""
    parsed = pydantic_core.from_json(arguments or "{}", allow_partial="trailing-strings")
    return str(parsed.get(_INPUT, ""))
