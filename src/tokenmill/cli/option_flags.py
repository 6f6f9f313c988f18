"""Makes a command's flags from the dataclasses that declare the options.

A parameter such as `server: Annotated[Given, FlagsOf(ServerSettings)]` stands for one flag for
each option. The command gets the validated values of those that the user gave.
"""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer

from tokenmill.config.option import Declaration, options_of
from tokenmill.contracts.errors import ConfigError

Given = dict[str, Any]
"""Values by the names of their fields."""

LIST_HELP = "Give a JSON list, or separate the values by commas."


class FlagsOf:
    """The flags of all options of `kind`, or of those that are named."""

    def __init__(
        self,
        kind: type,
        *names: str,
        renamed: Mapping[str, str] | None = None,
        helps: Mapping[str, str] | None = None,
    ) -> None:
        """`helps` replaces the help of options that have another default in this command."""
        options = dict(options_of(kind))
        for name, help in (helps or {}).items():
            option = dataclasses.replace(options[name].option, help=help)
            options[name] = options[name]._replace(option=option)
        self._declared = [options[name] for name in names or options]
        self._renamed = renamed or {}

    def parameters(self) -> Iterator[inspect.Parameter]:
        for declared in self._declared:
            flag = flag_of(declared, self._renamed.get(declared.name))
            yield inspect.Parameter(
                declared.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[_flag_type(declared) | None, flag],
            )

    def take(self, arguments: dict[str, Any]) -> Given:
        """Remove these flags from the command's arguments, and read those that were given."""
        given = {}
        for declared in self._declared:
            if (value := arguments.pop(declared.name)) is None:
                continue
            flag = self._renamed.get(declared.name) or declared.flag
            if declared.option.parse is not None:
                value = declared.option.parse(value)
            elif _is_list(declared):
                value = read_list(value, flag)
            given[declared.name] = declared.validate(value, flag)
        return given


def with_option_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a command's flags from its signature, so this gives it an expanded one."""
    groups: dict[str, FlagsOf] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        match get_args(parameter.annotation):
            case (_, FlagsOf() as group):
                groups[name] = group
                parameters += group.parameters()
            case _:
                parameters.append(parameter)
    if not groups:
        return command

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: group.take(arguments) for name, group in groups.items()}
        command(**arguments, **given)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def flag_of(declared: Declaration, renamed: str | None = None) -> Any:
    """Typer's description of one option's flag."""
    option, help, metavar = declared.option, declared.option.help, declared.option.metavar
    if choices := _choices(declared.type):
        metavar = metavar or "|".join(choices)
    if _is_list(declared):
        help, metavar = f"{help} {LIST_HELP}", "LIST"
    if declared.default is True:
        help += " By default, on."
    elif declared.default:
        default = ",".join(declared.default) if _is_list(declared) else declared.default
        help += f" By default, {default}."
    return typer.Option(
        *(declared.flags if renamed is None else [renamed]),
        help=help,
        metavar=metavar,
        min=option.ge,
        max=option.le,
        envvar=option.envvar,
        hidden=option.hidden,
        show_default=False,
    )


def read_list(text: str, flag: str) -> list[str]:
    if not text.lstrip().startswith("["):
        return [part.strip() for part in text.split(",") if part.strip()]
    try:
        values: list[str] = json.loads(text)
    except ValueError as error:
        raise ConfigError(f"{flag} is not valid JSON: {error}.") from None
    if not all(isinstance(value, str) for value in values):
        raise ConfigError(f"{flag} must be a list of strings.")
    return values


def _flag_type(declared: Declaration) -> Any:
    """Typer reads switches and plain numbers. All else reaches the option as text."""
    if declared.option.repeats:
        return list[str]
    types = [kind for kind in _alternatives(declared.type) if kind is not type(None)]
    return types[0] if types in ([bool], [int], [float]) else str


def _choices(kind: Any) -> list[str]:
    literals = (one for one in _alternatives(kind) if get_origin(one) is Literal)
    return [choice for literal in literals for choice in get_args(literal)]


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _is_list(declared: Declaration) -> bool:
    return get_origin(declared.type) is Sequence
