"""The values that keywords may have. llguidance checks only those that it comes to read."""

from collections.abc import Callable
from typing import Any

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_type(value: Any) -> bool:
    return all(kind in TYPES for kind in (value if isinstance(value, list) else [value]))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kinds)


_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_CHECKS: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "required": _is_names,
    "multipleOf": lambda value: _is_number(value) and value > 0,
    **dict.fromkeys(_COUNTS, _is_count),
    **dict.fromkeys(("minimum", "maximum"), _is_number),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _is(int, float, bool)),
    **dict.fromkeys(("pattern", "format", "$ref"), _is(str)),
    **dict.fromkeys(("properties", "patternProperties"), _is(dict)),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems", "enum"), _is(list)),
}


def is_malformed(keyword: str, value: object) -> bool:
    return keyword in _CHECKS and not _CHECKS[keyword](value)
