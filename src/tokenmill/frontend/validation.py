"""Checks arguments against their declared types, with errors that name the field."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError, FieldPath
from tokenmill.text.nesting import is_nested_deeper

Options = TypeVar("Options")


def validate(kind: type[Options], values: Mapping[str, Any], path: FieldPath = ()) -> Options:
    """`path` leads to `values`, where they are part of a larger body."""
    for name, value in values.items():
        check_nesting(value, (*path, name))
    try:
        parsed: Options = adapter_of(kind).validate_python(values)  # type: ignore[arg-type]
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
        steps, message = worst_problem(problems, values)
        raise BadRequestError.at((*path, *steps), f": {message}.") from None
    return parsed


def check_nesting(value: object, path: FieldPath) -> None:
    if is_nested_deeper(value, limits.MAX_NESTING):
        raise BadRequestError.at(path, f" is nested over {limits.MAX_NESTING} levels deep.")


def check_text_size(characters: int, field: str) -> None:
    if characters > limits.MAX_PROMPT_CHARACTERS:
        problem = f" has {characters} characters; the limit is {limits.MAX_PROMPT_CHARACTERS}."
        raise BadRequestError.at(field, problem)


@cache
def adapter_of(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def worst_problem(problems: Sequence[ErrorDetails], values: Any) -> tuple[list[int | str], str]:
    """The path and the message of the problem that tells the user most."""
    field = problems[0]["loc"][:1]
    located = [(_path(p, values), _message(p)) for p in problems[:100] if p["loc"][:1] == field]
    # Of a union's branches, the one that got furthest explains the most.
    steps, message = max(located, key=lambda problem: len(problem[0]))
    return steps, message


def _message(problem: ErrorDetails) -> str:
    """pydantic puts words of its own ahead of a validator's message."""
    return str(problem["ctx"]["error"]) if problem["type"] == "value_error" else problem["msg"]


def _path(problem: ErrorDetails, value: Any) -> list[int | str]:
    """The steps that lead through the input. pydantic mixes the names of types in with them."""
    steps: list[int | str] = []
    for step in problem["loc"]:
        is_index = isinstance(value, list | tuple) and isinstance(step, int) and step < len(value)
        if is_index or (isinstance(value, Mapping) and step in value):
            steps.append(step)
            value = value[step]
    if problem["type"] == "missing":
        steps.append(problem["loc"][-1])
    if (
        problem["type"].startswith("union_tag")
        and problem.get("ctx", {}).get("discriminator") == "'type'"
    ):
        steps.append("type")
    return steps
