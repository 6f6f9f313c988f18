"""Reads a body as loosely as Ollama's Go server and its sampler do."""

import math
from collections.abc import Mapping
from typing import Any

from tokenmill.server.bodies import Json, without_nulls

_NESTED_OBJECTS = ("messages", "tools", "tool_calls", "function")
_INTEGERS = ("num_ctx", "num_predict", "repeat_last_n", "seed", "top_k")
# Beyond these bounds llama.cpp's sampler does the same as at them.
_BOUNDS = {
    "temperature": (0, math.inf),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "typical_p": (1e-30, 1),
}
# Values below these switch the option off.
_LEAST_WITH_EFFECT = {"num_ctx": 1, "num_predict": 1, "seed": 0}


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


def effective_options(options: Mapping[str, Any] | None) -> Json:
    """Special values as what they mean. A wrong type stays, for validation to refuse."""
    fields = without_nulls(options or {})
    for name, value in list(fields.items()):
        if type(value) is not int and not (type(value) is float and math.isfinite(value)):
            continue
        if name in _INTEGERS:
            fields[name] = value = int(value)
        if name in _BOUNDS:
            lowest, highest = _BOUNDS[name]
            fields[name] = min(max(value, lowest), highest)
        if value < _LEAST_WITH_EFFECT.get(name, -math.inf):
            del fields[name]
    if isinstance(stops := fields.get("stop"), list):
        fields["stop"] = [stop for stop in stops if stop != ""]
    return fields


def tool_parameters(parameters: Json | None) -> Json | None:
    """Go's client writes a member that it lacks as null, or as an empty text."""
    if parameters is None:
        return None
    return {name: value for name, value in parameters.items() if value not in (None, "")}
