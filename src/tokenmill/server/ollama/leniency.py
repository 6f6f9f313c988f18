"""Reads a body as loosely as Ollama's Go server does."""

from typing import Any

from tokenmill.server.bodies import Json

_NESTED_OBJECTS = ("messages", "tools", "tool_calls", "function")


def in_lower_case(value: Any, levels: int = 4) -> Any:
    """Fields' names and roles may have any letter case. Keys of the caller's own maps stay."""
    if isinstance(value, list) and levels:
        return [in_lower_case(item, levels) if isinstance(item, dict) else item for item in value]
    if not isinstance(value, dict) or not levels:
        return value
    fields = {name.lower(): item for name, item in value.items()}
    for name in fields.keys() & _NESTED_OBJECTS:
        fields[name] = in_lower_case(fields[name], levels - 1)
    if isinstance(fields.get("role"), str):
        fields["role"] = fields["role"].lower()
    return fields


def tool_parameters(parameters: Json | None) -> Json | None:
    """Go's client writes a member that it lacks as null, or as an empty text."""
    if parameters is None:
        return None
    return {name: value for name, value in parameters.items() if value not in (None, "")}
