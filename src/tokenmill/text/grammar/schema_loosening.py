"""Widens a schema until it can be enforced. Each change keeps all values that it allowed."""

import time

from tokenmill.text.grammar.patterns import without_assertions
from tokenmill.text.grammar.schema_faults import (
    NOT_SUPPORTED,
    Fault,
    find_fault,
    pattern_error,
    unnoticed_fault,
    weaken_one_of,
)
from tokenmill.text.grammar.schema_shapes import TYPES, is_malformed
from tokenmill.text.grammar.schema_walk import OPTIONS_KEY, Schema, children, reachable, walk

_UNSUPPORTED = (
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
# Each of these keywords exempts some members from the others, which must then go with it.
_EXEMPTS_FROM = {
    "properties": ("additionalProperties",),
    "patternProperties": ("additionalProperties",),
    "prefixItems": ("items", "additionalItems"),
    "items": ("additionalItems",),
}
_NOTHING: tuple[object, ...] = ({"not": {}}, {"not": True})
_MOST_SEARCHES = 32
_SECONDS = 10


def loosen(schema: Schema) -> list[Fault]:
    """Edit the schema in place. Returns what is no longer enforced in full.

    Running out of time raises TimeoutError, so that load never changes what is enforced.
    """
    faults = _loosen_known_faults(schema)
    deadline = time.monotonic() + _SECONDS
    most_faults = len(faults) + _MOST_SEARCHES
    while (fault := find_fault(schema, deadline)) is not None:
        faults.append(fault)
        if fault.keyword is None or len(faults) > most_faults:
            _keep_outline(schema)
            break
        if fault.keyword == "oneOf":  # It changes nothing where the branches exclude each other.
            for node in list(reachable(schema, schema)):
                weaken_one_of(node)
        else:
            _loosen_keyword(dict(walk(schema))[fault.path], fault.keyword)
    return faults


def _loosen_known_faults(schema: Schema) -> list[Fault]:
    """One pass for the usual faults, each of which would otherwise cost a search."""
    paths = {id(node): path for path, node in walk(schema)}
    faults = []
    for node in reachable(schema, schema):
        if isinstance(branches := node.get("anyOf"), list):  # Zod writes these for `undefined`.
            node["anyOf"] = [branch for branch in branches if branch not in _NOTHING] or branches
        for keyword in list(node):
            if keyword in node and (reason := _known_fault(node, keyword)):
                faults.append(Fault(paths.get(id(node), "#"), keyword, reason))
                _loosen_keyword(node, keyword)
    return faults


def _known_fault(node: Schema, keyword: str) -> str | None:
    if keyword in _UNSUPPORTED:
        return NOT_SUPPORTED
    if is_malformed(keyword, node[keyword]):
        return "its value is not valid."
    if keyword == "pattern":
        return pattern_error(node[keyword])
    return unnoticed_fault(node, keyword)


def _loosen_keyword(node: Schema, keyword: str) -> None:
    value = node.pop(keyword)
    if keyword == "pattern" and isinstance(value, str):
        if (wider := without_assertions(value)) != value and pattern_error(wider) is None:
            node[keyword] = wider
    elif keyword == "propertyNames" and isinstance(value, dict):
        _restate_names(node, value)
    elif not all(isinstance(child, dict | bool) for _, child in children(keyword, value)):
        if isinstance(value, dict):
            node[keyword] = {name: _as_schema(child) for name, child in value.items()}
        else:
            node[keyword] = list(map(_as_schema, value))
    else:
        for dependent in _EXEMPTS_FROM.get(keyword, ()):
            node.pop(dependent, None)


def _as_schema(value: object) -> object:
    return value if isinstance(value, dict | bool) else True


def _restate_names(node: Schema, names: Schema) -> None:
    """A map whose keys have a list or a pattern can say so with other keywords."""
    if node.keys() & {"properties", "patternProperties"}:
        return
    values, listed = node.get("additionalProperties", True), names.get("enum")
    if isinstance(listed, list) and all(isinstance(name, str) for name in listed):
        node |= {"properties": dict.fromkeys(listed, values), "additionalProperties": False}
    elif isinstance(pattern := names.get("pattern"), str) and pattern_error(pattern) is None:
        node |= {"patternProperties": {pattern: values}, "additionalProperties": False}


def _keep_outline(schema: Schema) -> None:
    """Keep only the type, and the names and types of the properties."""
    outline = _type_of(schema) | {OPTIONS_KEY: schema[OPTIONS_KEY], "additionalProperties": True}
    if isinstance(listed := schema.get("properties"), dict):
        outline["properties"] = {name: _type_of(child) for name, child in listed.items()}
    if isinstance(required := schema.get("required"), list):
        outline["required"] = [name for name in required if isinstance(name, str)]
    schema.clear()
    schema.update(outline)


def _type_of(schema: object) -> Schema:
    kind = schema.get("type") if isinstance(schema, dict) else None
    return {"type": kind} if kind in TYPES else {}
