"""Finds the keyword that keeps a schema from being enforced. llguidance gives no path."""

import bisect
import json
import time
from dataclasses import dataclass
from functools import lru_cache

from llguidance import LLMatcher

from tokenmill.contracts.errors import ConstraintError
from tokenmill.text.grammar.lark import Lark
from tokenmill.text.grammar.library import LIMITS, explain, run_compiler
from tokenmill.text.grammar.schema_rewrites import LARGEST_INTEGER
from tokenmill.text.grammar.schema_walk import OPTIONS_KEY, Schema, children, walk

NOT_SUPPORTED = "it is not supported."

_SEARCH_SECONDS = 2.0
_KEPT_SCALARS = 1024
_SKELETON = ("properties", "$defs", "definitions", "anyOf", "allOf", "items", "prefixItems")
_NUMERIC = ("const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


@dataclass(frozen=True)
class Fault:
    path: str
    keyword: str | None
    """The keyword at fault, or None where no one keyword is."""
    reason: str

    def __str__(self) -> str:
        keyword = "" if self.keyword is None else f", keyword {self.keyword!r}"
        return f"at {self.path}{keyword}: {self.reason}"


def find_fault(schema: Schema, deadline: float | None = None) -> Fault | None:
    """Past a `deadline` it raises TimeoutError. Without one, a long search blames no keyword."""
    for path, node in walk(schema):
        for keyword in node:
            if reason := unnoticed_fault(node, keyword):
                return Fault(path, keyword, reason)
    if (error := _compile_error(schema)) is None:
        return None
    try:
        return _faulty_pattern(schema) or _locate(schema, error, deadline)
    except TimeoutError:
        if deadline is not None:
            raise
        return Fault("#", None, error)


def _faulty_pattern(schema: Schema) -> Fault | None:
    """Find the commonest fault in agents' tool schemas, which needs no bisection."""
    for path, node in walk(schema):
        if isinstance(pattern := node.get("pattern"), str) and (error := pattern_error(pattern)):
            return Fault(path, "pattern", error)
    return None


def pattern_error(pattern: str) -> str | None:
    return _scalar_error(json.dumps({"type": "string", "pattern": pattern}))


def is_satisfiable(scalar: Schema) -> bool:
    """Whether any value fits a scalar part of a schema that compiles."""
    return "Unsatisfiable" not in (_scalar_error(json.dumps(scalar)) or "")


@lru_cache(_KEPT_SCALARS)
def _scalar_error(source: str) -> str | None:
    return _compile_error(json.loads(source))


def unnoticed_fault(node: Schema, keyword: str) -> str | None:
    """Find what llguidance would misreport, or accept and then not enforce."""
    value = node[keyword]
    for step, child in children(keyword, value):
        if not isinstance(child, dict | bool):
            return f"{keyword}{step} is not a schema."
    if keyword in _NUMERIC and _holds_huge_number(value):
        return f"numbers beyond ±{LARGEST_INTEGER} would be rounded."
    if keyword == "minProperties" and type(value) is int and value > 1:
        required = node.get("required")
        if value > (len(required) if isinstance(required, list) else 0):
            return "nothing would keep the model from repeating a key to reach that many."
    return None


def _holds_huge_number(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_huge_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > LARGEST_INTEGER


def _compile_error(schema: Schema) -> str | None:
    lark = Lark({})
    source = lark.source(lark.json(schema))
    try:
        error = explain(run_compiler(lambda: LLMatcher.validate_grammar(source, limits=LIMITS)))
    except ConstraintError as failure:
        return str(failure)
    # The advice is about an option of the library, which requests cannot set.
    error = error.partition(" Enable 'coerce_one_of'")[0]
    return error.rpartition("failed to compile JSON schema: ")[2] or None


def _locate(schema: Schema, error: str, deadline: float | None) -> Fault:
    """Puts the keywords back one by one, by bisection, until the schema fails."""
    suspects = _suspects(schema)
    end = time.monotonic() + _SEARCH_SECONDS if deadline is None else deadline

    def fails_with(count: int) -> bool:
        if time.monotonic() > end:
            raise TimeoutError
        return _compile_error(_without(schema, set(suspects[count:]))) is not None

    count = bisect.bisect_left(range(len(suspects)), True, key=fails_with)
    if count == 0:
        return Fault("#", None, error)
    reason = _compile_error(_without(schema, set(suspects[count:]))) or error
    if reason.startswith("Unimplemented keys"):  # The library's list only repeats the keyword.
        reason = NOT_SUPPORTED
    return Fault(*suspects[count - 1], reason)


def _suspects(schema: Schema) -> list[tuple[str, str]]:
    found = [
        (path, keyword)
        for path, node in walk(schema)
        for keyword, value in node.items()
        if keyword != OPTIONS_KEY and not (keyword in _SKELETON and children(keyword, value))
    ]
    # Definitions are compiled only once they are referred to, so references return first.
    # Whether the branches of a oneOf overlap shows only when they are whole, so it returns last.
    # The type of the whole is never blamed for what contradicts it.
    ranks = {"$ref": 0, "oneOf": 2}
    return sorted(found, key=lambda one: -1 if one == ("#", "type") else ranks.get(one[1], 1))


def _without(schema: Schema, removed: set[tuple[str, str]]) -> Schema:
    """A copy without these keywords at these paths. A oneOf is weakened to anyOf."""
    copy: Schema = json.loads(json.dumps(schema))
    for path, node in list(walk(copy)):
        for keyword in [keyword for keyword in node if (path, keyword) in removed]:
            if keyword == "oneOf":
                weaken_one_of(node)
            else:
                del node[keyword]
    return copy


def weaken_one_of(node: Schema) -> None:
    if not children("oneOf", branches := node.pop("oneOf", None)):
        return
    if "anyOf" not in node:
        node["anyOf"] = branches
    elif isinstance(members := node.setdefault("allOf", []), list):
        members.append({"anyOf": branches})
