"""Changes to a schema after which it allows no value that it did not allow before."""

from typing import Any

from tokenmill.text.grammar.schema_walk import Schema, reachable, resolve

LARGEST_INTEGER = 2**53 - 1
"""llguidance holds numbers as doubles."""

# Schema generators write these. They rule nothing out, but llguidance would refuse them.
_VACUOUS = {"uniqueItems": (False,), "propertyNames": (True, {}, {"type": "string"})}
_ENFORCED_FORMATS = (
    *("date-time", "date", "time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_OBJECT_KEYWORDS = {"properties", "required", "minProperties"}


def simplify(node: Schema, root: Schema) -> None:
    for keyword, values in _VACUOUS.items():
        if keyword in node and node[keyword] in values:
            del node[keyword]
    # In JSON Schema a format is an annotation, unless the validator knows it.
    if isinstance(node.get("format"), str) and node["format"] not in _ENFORCED_FORMATS:
        del node["format"]
    for keyword, sign in _BOUNDS.items():
        if isinstance(bound := node.get(keyword), int | float) and sign * bound > LARGEST_INTEGER:
            node[keyword] = sign * LARGEST_INTEGER
    _require_discriminator(node, root)


def _require_discriminator(node: Schema, root: Schema) -> None:
    """pydantic leaves a tag with a default optional, and then the branches would overlap."""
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


def close_objects(schema: Schema) -> None:
    """Keep a model to the properties that are listed, unless the schema speaks of others."""
    nodes = list(reachable(schema, schema))
    combined = {
        id(part)
        for node in nodes
        if _combines_objects(node)
        for part in reachable(schema, node, through_definitions=False)
    }
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        if id(node) in combined or not isinstance(listed, dict) or not isinstance(required, list):
            continue
        needs_others = "minProperties" in node or any(str(name) not in listed for name in required)
        if not needs_others and "patternProperties" not in node:
            node.setdefault("additionalProperties", False)


def _combines_objects(node: Schema) -> bool:
    """Where several schemas describe one value, closing one would shut the others out."""
    members: Any = node.get("allOf")
    descriptions = len(members) if isinstance(members, list) else 0
    descriptions += len(node.keys() & {"$ref", "anyOf", "oneOf", "enum", "const"})
    descriptions += bool(node.keys() & (_OBJECT_KEYWORDS | {"items", "prefixItems"}))
    return descriptions > 1
