"""The structure of a JSON schema."""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

OPTIONS_KEY = "x-guidance"
"""Where llguidance reads its own settings."""

_NAMED = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_LISTED = ("anyOf", "allOf", "oneOf", "prefixItems", "items")
_SINGLE = (
    "items",
    "additionalItems",
    "additionalProperties",
    "unevaluatedItems",
    "unevaluatedProperties",
    "propertyNames",
    "contains",
    "not",
    "if",
    "then",
    "else",
)


def children(keyword: str, value: object) -> list[tuple[str, object]]:
    """The schemas under a keyword, each with its JSON pointer from there."""
    if keyword in _NAMED and isinstance(value, dict):
        return [(f"/{_escape(name)}", child) for name, child in value.items()]
    if keyword in _LISTED and isinstance(value, list):
        return [(f"/{index}", child) for index, child in enumerate(value)]
    if keyword in _SINGLE and isinstance(value, dict):
        return [("", value)]
    return []


def walk(schema: object, path: str = "#") -> Iterator[tuple[str, Schema]]:
    """Every schema object, parents first. Each may be edited before its children are visited."""
    if isinstance(schema, dict):
        yield path, schema
        for keyword, value in schema.items():
            for step, child in children(keyword, value):
                yield from walk(child, f"{path}/{keyword}{step}")


def _escape(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")
