"""The structure of a JSON schema."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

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


def reachable(root: Schema, start: Schema, through_definitions: bool = True) -> Iterator[Schema]:
    """The schema objects within `start` or referred to from there, each once."""
    seen: set[int] = set()
    waiting: list[object] = [start]
    while waiting:
        node = waiting.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        waiting.append(resolve(root, node))
        for keyword, value in node.items():
            if through_definitions or keyword not in ("$defs", "definitions"):
                waiting += (child for _, child in children(keyword, value))


def resolve(root: Schema, node: Schema) -> Schema | None:
    """What the node's `$ref` points to, if that is an object within `root`."""
    anchor, *steps = unquote(str(node.get("$ref"))).split("/")
    target: Any = root if anchor == "#" else None
    for step in steps:
        if isinstance(target, list):
            target = dict(zip(map(str, range(len(target))), target, strict=True))
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None


def _escape(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")
