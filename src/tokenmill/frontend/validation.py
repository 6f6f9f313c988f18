"""Checks arguments against their declared types, with errors that name the field."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, SchemaValidator, core_schema

from tokenmill.contracts import limits
from tokenmill.contracts.errors import BadRequestError, FieldPath
from tokenmill.text.nesting import is_nested_deeper

Options = TypeVar("Options")

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")


def validate(kind: type[Options], values: Mapping[str, Any], path: FieldPath = ()) -> Options:
    """`path` leads to `values`, where they are part of a larger body."""
    for name, value in values.items():
        check_nesting(value, (*path, name))
    try:
        parsed: Options = _validator_of(kind).validate_python(values)  # type: ignore[arg-type]
    except ValidationError as error:
        # The problems refer to this frame, so a variable for them would make a reference cycle.
        steps, message = worst_problem(error.errors(include_url=False, include_input=False), values)
        raise BadRequestError.at((*path, *steps), f": {message}.") from None
    return parsed


def check_nesting(value: object, path: FieldPath) -> None:
    if is_nested_deeper(value, limits.MAX_NESTING):
        raise BadRequestError.at(path, f" is nested over {limits.MAX_NESTING} levels deep.")


def excess_in_json(*texts: str) -> str | None:
    """Describes the limit that these JSON texts exceed together, if any.

    It is checked before parsing, because two bytes of JSON can take 90 bytes of memory.
    """
    if sum(map(len, texts)) <= limits.MAX_BODY_CONTAINERS:
        return None
    strings = containers = commas = 0
    for text in texts:
        unescaped = text.replace("\\\\", "").replace('\\"', "")
        if (strings := strings + unescaped.count('"') // 2) > limits.MAX_BODY_STRINGS:
            return f"over {limits.MAX_BODY_STRINGS} strings and keys, which is the limit"
        structure = "".join(unescaped.split('"')[::2])
        containers += structure.count("[") + structure.count("{")
        commas += structure.count(",")
    if containers > limits.MAX_BODY_CONTAINERS:
        return f"over {limits.MAX_BODY_CONTAINERS} objects and arrays, which is the limit"
    if commas + containers > limits.MAX_BODY_VALUES:
        return f"over {limits.MAX_BODY_VALUES} values, which is the limit"
    return None


def check_text_size(characters: int, field: str) -> None:
    if characters > limits.MAX_PROMPT_CHARACTERS:
        problem = f" has {characters} characters; the limit is {limits.MAX_PROMPT_CHARACTERS}."
        raise BadRequestError.at(field, problem)


@cache
def type_adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


@cache
def _validator_of(kind: type) -> SchemaValidator:
    return SchemaValidator(_failing_fast(type_adapter(kind).core_schema))


def _failing_fast(schema: Any) -> Any:
    """A copy of a core schema, in which every collection stops at its first wrong item.

    pydantic otherwise builds an error for each item, in each branch of a union.
    """
    if type(schema) in (list, tuple):
        return type(schema)(map(_failing_fast, schema))
    if not isinstance(schema, dict):
        return schema
    copy: Any = {key: _failing_fast(value) for key, value in schema.items()}
    if copy.get("type") in _COLLECTIONS:
        copy["fail_fast"] = True
    elif copy.get("type") == "typed-dict" and copy.get("extra_behavior") == "forbid":
        trim, name = partial(_with_one_unknown_key, copy["fields"]), copy.pop("ref", None)
        return core_schema.no_info_before_validator_function(trim, copy, ref=name)
    return copy


def _with_one_unknown_key(known: Collection[str], value: object) -> object:
    if not isinstance(value, dict) or len(value) <= len(known):
        return value
    unknown = next(key for key in value if key not in known)
    return {key: value[key] for key in (*known, unknown) if key in value}


def worst_problem(problems: Sequence[ErrorDetails], values: Any) -> tuple[list[int | str], str]:
    """The path and the message of the problem that tells the user most."""
    field = problems[0]["loc"][:1]
    candidates = [problem for problem in problems[:100] if problem["loc"][:1] == field]
    worst = max(candidates, key=partial(_progress, values))
    return _path(worst, values), _message(worst)


def _progress(values: Any, problem: ErrorDetails) -> int:
    """Of a union's branches, the one that got deepest explains the most.

    One that fails at the first item of a list has got less far than one that finds it too long.
    """
    steps = _path(problem, values)
    if problem["type"] == "too_long":
        return 2 * len(steps) + 2
    return 2 * len(steps) - (steps[-1:] == [0])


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
