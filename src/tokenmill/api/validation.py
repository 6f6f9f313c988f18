"""Checks arguments against their declared types, with errors that name the field."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from tokenmill.api import limits
from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.nesting import is_nested_deeper

Options = TypeVar("Options")


def validate(kind: type[Options], values: Mapping[str, Any]) -> Options:
    for name, value in values.items():
        check_nesting(value, name)
    try:
        parsed: Options = adapter_of(kind).validate_python(values)  # type: ignore[arg-type]
    except ValidationError as error:
        raise _bad_request(error, values) from None
    return parsed


def check_nesting(value: object, param: str) -> None:
    if is_nested_deeper(value, limits.MAX_NESTING):
        raise BadRequestError(f"{param} is nested over {limits.MAX_NESTING} levels deep.", param)


@cache
def adapter_of(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _bad_request(error: ValidationError, values: Mapping[str, Any]) -> BadRequestError:
    steps, message = worst_problem(error.errors(include_url=False, include_input=False), values)
    path = path_text(steps)
    return BadRequestError(f"{path}: {message}.", path or None)


def worst_problem(problems: Sequence[ErrorDetails], values: Any) -> tuple[list[int | str], str]:
    """Where it lies, and its message."""
    field = problems[0]["loc"][:1]
    located = [(_path(p, values), p["msg"]) for p in problems[:100] if p["loc"][:1] == field]
    # Of a union's branches, the one that got furthest explains the most.
    steps, message = max(located, key=lambda problem: len(problem[0]))
    return steps, message.removeprefix("Value error, ")


def path_text(steps: Sequence[int | str]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:]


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
