"""Explains what is wrong in a model file or in one entry."""

import difflib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tokenmill.catalog.document import Steps
from tokenmill.config.option import OptionError
from tokenmill.contracts.errors import path_text
from tokenmill.frontend.validation import worst_problem

Parsed = TypeVar("Parsed", bound=BaseModel)

_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")


def parse(
    kind: type[Parsed],
    content: Any,
    fail: Callable[[Steps, str], Exception],
    whole: str = "The file",
) -> Parsed:
    """Validate `content`. `fail` makes the error from the path to the mistake and its message."""
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
    # A misspelled key also leaves the right one missing, and explains more.
    unknown = [problem for problem in problems if problem["type"] in _UNKNOWN_KEY]
    steps, message = worst_problem(unknown[:1] or problems, content)
    if unknown:
        message = f"This key is unknown. The nearest is {_nearest_key(kind, steps)}"
    elif isinstance(cause := problems[0].get("ctx", {}).get("error"), OptionError):
        steps = [*steps, "engine", cause.option]
    elif message.startswith("Input should be a valid dictionary"):
        message = "Input should be a mapping of keys to values"
    raise fail(steps, f"{path_text(steps) or whole}: {message.rstrip('.')}.")


def _nearest_key(kind: type[BaseModel], steps: Steps) -> str:
    """The valid key most like the unknown one, in the same section or else in one inside it."""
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
