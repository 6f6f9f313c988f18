"""Rewrites that keep or narrow the values that a schema allows, and never widen them."""

from typing import Any

from tokenmill.text.grammar.schema_walk import Schema, reachable, resolve

LARGEST_INTEGER = 2**53 - 1
"""llguidance holds numbers as doubles, which are exact for integers up to here."""

# Schema generators write these. They rule nothing out, but llguidance would refuse them.
_VACUOUS = {"uniqueItems": (False,), "propertyNames": (True, {}, {"type": "string"})}
_ENFORCED_FORMATS = ("duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_MINUTE})"
# llguidance's own allow the year 0, a 29 February in any year and a leap second in any minute.
_CALENDAR_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}[tT]{_TIME}"}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_OBJECT_KEYWORDS = {"properties", "required", "minProperties"}
# These describe an object beside its `properties`, and may call for further ones.
_CONDITIONS = {"not", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"}


def simplify(node: Schema, root: Schema) -> None:
    for keyword, values in _VACUOUS.items():
        if keyword in node and node[keyword] in values:
            del node[keyword]
    # In JSON Schema a format is an annotation, unless the validator knows it.
    if isinstance(format := node.get("format"), str) and format not in _ENFORCED_FORMATS:
        del node["format"]
        if pattern := _CALENDAR_FORMATS.get(format):
            _add_pattern(node, f"^{pattern}$")
    _require_discriminator(node, root)


def _add_pattern(node: Schema, pattern: str) -> None:
    if "pattern" not in node:
        node["pattern"] = pattern
    elif isinstance(members := node.setdefault("allOf", []), list):
        members.append({"pattern": pattern})


def narrow_bounds(node: Schema) -> None:
    for keyword, sign in _BOUNDS.items():
        if isinstance(bound := node.get(keyword), int | float) and sign * bound > LARGEST_INTEGER:
            node[keyword] = sign * LARGEST_INTEGER


def _require_discriminator(node: Schema, root: Schema) -> None:
    """Require a union's tag. pydantic leaves one with a default optional, so branches overlap."""
    discriminator, branches = node.get("discriminator"), node.get("oneOf")
    if not isinstance(discriminator, dict) or not isinstance(branches, list):
        return
    tag = discriminator.get("propertyName")
    for branch in branches:
        target = (resolve(root, branch) or branch) if isinstance(branch, dict) else {}
        listed, required = target.get("properties"), target.get("required", [])
        is_listed = isinstance(listed, dict) and isinstance(tag, str) and tag in listed
        if is_listed and isinstance(required, list) and tag not in required:
            target["required"] = [*required, tag]


def closable_objects(schema: Schema) -> list[Schema]:
    """The objects that may get `additionalProperties: false`: they ask for no unlisted key."""
    nodes = list(reachable(schema, schema))
    combined = {
        id(part)
        for node in nodes
        if _combines_objects(node)
        for part in reachable(schema, node, through_definitions=False)
    }
    return [node for node in nodes if id(node) not in combined and _lists_all_properties(node)]


def _lists_all_properties(node: Schema) -> bool:
    listed, required = node.get("properties"), node.get("required", [])
    if not listed or not isinstance(listed, dict) or not isinstance(required, list):
        return False
    if node.keys() & {
        "additionalProperties",
        "minProperties",
        "patternProperties",
        "propertyNames",
    }:
        return False
    is_open = node.get("unevaluatedProperties", False) is not False
    return not is_open and all(str(name) in listed for name in required)


def _combines_objects(node: Schema) -> bool:
    """Where several schemas describe one value, closing one would shut the others out."""
    members: Any = node.get("allOf")
    descriptions = len(members) if isinstance(members, list) else 0
    descriptions += len(node.keys() & {"$ref", "anyOf", "oneOf", "enum", "const", *_CONDITIONS})
    descriptions += bool(node.keys() & (_OBJECT_KEYWORDS | {"items", "prefixItems"}))
    return descriptions > 1
