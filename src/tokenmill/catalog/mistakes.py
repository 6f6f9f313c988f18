"""Explains what is wrong in a model file or in one entry."""

import contextlib
import difflib
from collections.abc import Callable, Iterator
from functools import reduce
from operator import getitem
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tokenmill.api.validation import path_text, worst_problem
from tokenmill.catalog.document import Steps

Parsed = TypeVar("Parsed", bound=BaseModel)

_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")


def parse(
    kind: type[Parsed],
    content: Any,
    fail: Callable[[Steps, str], Exception],
    whole: str = "The file",
) -> Parsed:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
    # A misspelled key also leaves the right one missing, and explains more.
    unknown = [problem for problem in problems if problem["type"] in _UNKNOWN_KEY]
    steps, message = worst_problem(unknown[:1] or problems, content)
    if unknown:
        message = f"This key is unknown. The nearest is {_nearest_key(kind, steps)}"
    elif (key := message.split()[0].partition("=")[0]) in _engine_keys(content, steps):
        steps = [*(step for step in steps if step != "engine"), "engine", key]
    elif message.startswith("Input should be a valid dictionary"):
        message = "Input should be a mapping of keys to values"
    raise fail(steps, f"{path_text(steps) or whole}: {message.rstrip('.')}.")


def _engine_keys(content: Any, steps: Steps) -> Any:
    """The engine's checks see all of its settings at once, and start with the wrong one's name."""
    with contextlib.suppress(LookupError, TypeError):
        entry = reduce(getitem, (step for step in steps if step != "engine"), content)
        return dict(entry["engine"]) if isinstance(entry["engine"], dict) else ()
    return ()


def _nearest_key(kind: type[BaseModel], steps: Steps) -> str:
    """Beside the wrong one, or else in a section beside it."""
    schema = kind.model_json_schema()
    definitions, section = schema.get("$defs", {}), schema["properties"]
    for step in steps[:-1]:
        if isinstance(step, str):
            section = _keys_of(section.get(step, {}), definitions)
    places = {
        inner: f"{inner}, under {outer}"
        for outer, value in section.items()
        for inner in _keys_of(value, definitions)
    }
    wrong = str(steps[-1]).lower().replace("-", "_")
    for candidates, cutoff in ((section, 0.8), (places, 0.8), (section, 0.0)):
        if found := difflib.get_close_matches(wrong, candidates, 1, cutoff):
            return found[0] if found[0] in section else places[found[0]]
    return "none"


def _keys_of(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    def objects(part: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if "$ref" in part:
            yield from objects(definitions[part["$ref"].rpartition("/")[2]])
        for inner in (*part.get("anyOf", ()), *filter(None, [part.get("items")])):
            yield from objects(inner)
        yield part.get("properties", {})

    return {key: value for keys in objects(schema) for key, value in keys.items()}
