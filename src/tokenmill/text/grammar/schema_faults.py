"""Finds the keyword that keeps a schema from compiling. llguidance gives no path."""

import bisect
import json
import time

from llguidance import LLMatcher

from tokenmill.contracts.errors import ConstraintError
from tokenmill.text.grammar.lark import Lark
from tokenmill.text.grammar.library import LIMITS, explain, run_compiler
from tokenmill.text.grammar.schema_walk import OPTIONS_KEY, Schema, children, walk

_SEARCH_SECONDS = 2.0
_SKELETON = ("properties", "$defs", "definitions", "anyOf", "allOf", "items", "prefixItems")


def compile_error(schema: Schema) -> str | None:
    lark = Lark({})
    source = lark.source(lark.json(schema))
    try:
        error = explain(run_compiler(lambda: LLMatcher.validate_grammar(source, limits=LIMITS)))
    except ConstraintError as failure:
        return str(failure)
    # The advice is about an option of the library, which requests cannot set.
    error = error.partition(" Enable 'coerce_one_of'")[0]
    return error.rpartition("failed to compile JSON schema: ")[2] or None


def locate_fault(schema: Schema, error: str) -> str:
    """Puts the keywords back one by one, by bisection, until the schema fails."""
    for path, node in walk(schema):
        for keyword, value in node.items():
            for step, child in children(keyword, value):
                if not isinstance(child, dict | bool):
                    return f"at {path}, keyword {keyword!r}: {keyword}{step} is not a schema."
    suspects = _suspects(schema)
    deadline = time.monotonic() + _SEARCH_SECONDS

    def fails_with(count: int) -> bool:
        if time.monotonic() > deadline:
            raise TimeoutError
        return compile_error(_without(schema, set(suspects[count:]))) is not None

    try:
        count = bisect.bisect_left(range(len(suspects)), True, key=fails_with)
    except TimeoutError:
        count = 0
    if count == 0:
        return f"at #: {error}"
    path, keyword = suspects[count - 1]
    reason = compile_error(_without(schema, set(suspects[count:])))
    return f"at {path}, keyword {keyword!r}: {reason}"


def _suspects(schema: Schema) -> list[tuple[str, str]]:
    found = [
        (path, keyword)
        for path, node in walk(schema)
        for keyword, value in node.items()
        if keyword != OPTIONS_KEY and not (keyword in _SKELETON and children(keyword, value))
    ]
    # Definitions are compiled only once they are referred to, so references return first.
    # Whether the branches of a oneOf overlap shows only when they are whole, so it returns last.
    return sorted(found, key=lambda suspect: {"$ref": 0, "oneOf": 2}.get(suspect[1], 1))


def _without(schema: Schema, removed: set[tuple[str, str]]) -> Schema:
    copy: Schema = json.loads(json.dumps(schema))
    for path, node in list(walk(copy)):
        for keyword in [keyword for keyword in node if (path, keyword) in removed]:
            value = node.pop(keyword)
            if keyword == "oneOf" and children(keyword, value):
                node.setdefault("anyOf", value)
    return copy
