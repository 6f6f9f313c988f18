"""What a prepared schema says of one value, as lists of parts without unions or references."""

from collections.abc import Iterator, Sequence
from typing import Any

from tokenmill.text.grammar.schema_faults import is_satisfiable
from tokenmill.text.grammar.schema_shapes import is_malformed
from tokenmill.text.grammar.schema_walk import Schema, resolve

_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {
    "object": (),
    "array": (),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _NUMERIC,
    "integer": _NUMERIC,
    "boolean": (),
    "null": (),
}
_KIND_OF = {
    dict: "object",
    list: "array",
    str: "string",
    float: "number",
    int: "number",
    bool: "boolean",
    type(None): "null",
}
# No reply has this many items, and Lark's counts have 32 bits.
_ENDLESS = 2**30


class TooComplexError(Exception):
    """Only llguidance's own compiler can follow the schema."""


def alternatives(
    root: Schema, schemas: Sequence[object], chosen: frozenset[tuple[int, str]] = frozenset()
) -> Iterator[list[Schema]]:
    """One list of parts for each way to choose among the branches of the unions."""
    if (parts := _flatten(root, schemas)) is None:
        return
    for part in parts:
        for keyword in ("anyOf", "oneOf", "enum", "const"):
            if keyword in part and (id(part), keyword) not in chosen:
                if (branches := _branches(part, keyword)) is None:
                    continue
                for branch in branches:
                    yield from alternatives(root, [*parts, branch], chosen | {(id(part), keyword)})
                return
    yield parts


def _flatten(root: Schema, schemas: Sequence[object]) -> list[Schema] | None:
    parts: dict[int, Schema] = {}
    waiting = list(schemas)
    for schema in waiting:
        if schema is False:
            return None
        if isinstance(schema, dict) and id(schema) not in parts:
            for keyword, value in schema.items():
                if is_malformed(keyword, value):
                    raise TooComplexError(f"the value of {keyword} is not valid.")
            parts[id(schema)] = schema
            waiting += schema.get("allOf", ())
            if "$ref" in schema:
                if (target := resolve(root, schema)) is None:
                    raise TooComplexError(
                        f"the reference {schema['$ref']} is not a path within it."
                    )
                waiting.append(target)
    return list(parts.values())


def _branches(part: Schema, keyword: str) -> list[object] | None:
    """A prepared oneOf has branches that exclude each other, so it is an anyOf."""
    if keyword in ("anyOf", "oneOf"):
        return list(part[keyword])
    values = _constants(part, keyword)
    if any(isinstance(value, dict | list) for value in values):
        return list(map(_exactly, values))
    return None


def _constants(part: Schema, keyword: str) -> list[Any]:
    return [part[keyword]] if keyword == "const" else list(part[keyword])


def _exactly(value: object) -> Schema:
    if isinstance(value, dict):
        properties = {name: _exactly(item) for name, item in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}
    if isinstance(value, list):
        items = list(map(_exactly, value))
        return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}
    return {"const": value}


def kinds_of(parts: Sequence[Schema]) -> list[str]:
    """The types that all parts allow. "integer" is left out where "number" covers it."""
    limits = [part["type"] for part in parts if "type" in part]
    for keyword in ("enum", "const"):
        for part in parts:
            if keyword in part:
                limits.append([_KIND_OF[type(value)] for value in _constants(part, keyword)])
    kinds = set(_KEYWORDS)
    for limit in limits:
        allowed = {limit} if isinstance(limit, str) else set(limit)
        kinds &= allowed | {"integer"} if "number" in allowed else allowed
    if "number" in kinds:
        kinds.discard("integer")
    return [kind for kind in _KEYWORDS if kind in kinds]


def scalar_schema(kind: str, parts: Sequence[Schema]) -> Schema | None:
    """What the parts ask of a scalar of this type, or None if they ask nothing."""
    schema: Schema = {"type": kind}
    for part in parts:
        own = {key: part[key] for key in (*_KEYWORDS[kind], "enum", "const") if key in part}
        if own.keys() & schema.keys():
            schema.setdefault("allOf", []).append(own)
        else:
            schema |= own
    return schema if len(schema) > 1 else None


def bounds(parts: Sequence[Schema], lower: str, upper: str) -> tuple[int, int | None]:
    least = max((int(part.get(lower, 0)) for part in parts), default=0)
    most = min((int(part.get(upper, _ENDLESS)) for part in parts), default=_ENDLESS)
    return min(least, _ENDLESS), most if most < _ENDLESS else None


def item_schemas(parts: Sequence[Schema]) -> list[list[object]]:
    """The schemas of each leading item of an array, and last those of all further items."""
    layouts = []
    for part in parts:
        if isinstance(items := part.get("items", True), list):  # A tuple, before draft 2020-12.
            layouts.append([*items, part.get("additionalItems", True)])
        else:
            layouts.append([*part.get("prefixItems", ()), items])
    length = max(map(len, layouts), default=1)
    return [[row[min(index, len(row) - 1)] for row in layouts] for index in range(length)]


def property_schemas(parts: Sequence[Schema], name: str) -> list[object]:
    schemas: list[object] = []
    for part in parts:
        own = [
            schema
            for pattern, schema in part.get("patternProperties", {}).items()
            # Python's engine has another syntax, and can take exponential time.
            if is_satisfiable({"const": name, "pattern": pattern})
        ]
        if name in part.get("properties", ()):
            own.append(part["properties"][name])
        schemas += own or [part.get("additionalProperties", True)]
    return schemas
