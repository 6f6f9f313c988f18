"""The blocks of command-line.md, from the commands as Typer has built them."""

import textwrap
from collections import Counter
from collections.abc import Container
from enum import Enum
from typing import Any, NamedTuple

import typer

from tokenmill.cli.main import create_app
from tools.reference.markdown import code, paragraph, split_default, table, with_range

_SHARED_FROM = 3
"""A flag that this many commands have alike is described once, in the table of shared flags."""
_HEADINGS = ("Flag", "Value", "Default", "Meaning")
_KINDS = {"int": "integer", "float": "number", "str": "text", "path": "path"}


class Flag(NamedTuple):
    """A row of a table. It may describe a positional argument too."""

    names: str
    value: str
    default: str
    meaning: str


def commands(command: Any = None, name: str = "tokenmill") -> dict[str, Any]:
    """Every command and subcommand, by the words that start it. Typer's class is private."""
    command = command or typer.main.get_command(create_app())
    found = {name: command}
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found


def blocks() -> dict[str, str]:
    found = commands()
    uses = Counter(
        _flag(parameter)
        for command in found.values()
        for parameter in command.params
        if not _is_argument(parameter)
    )
    shared = [flag for flag, count in uses.items() if count >= _SHARED_FROM]
    sections = {name: _section(name, command, shared) for name, command in found.items()}
    return sections | {"shared flags": table(_HEADINGS, shared)}


def _section(name: str, command: Any, shared: Container[Flag]) -> str:
    description, _, examples = command.help.partition("\b")
    flags = [_flag(parameter) for parameter in command.params]
    parts = [f"```text\n{_usage(name, command)}\n```"]
    parts += map(paragraph, description.strip().split("\n\n"))
    lines = textwrap.dedent(examples.partition(":\n")[2]).strip()
    parts.append(f"<!-- test: needs the reader's models and files -->\n```sh\n{lines}\n```")
    if own := [flag for flag in flags if flag not in shared]:
        parts.append(table(_HEADINGS, own))
    if names := [flag.names.partition(",")[0] for flag in flags if flag in shared]:
        parts.append(paragraph(f"[Shared flags](#shared-flags): {', '.join(names)}."))
    return "\n\n".join(parts)


def _usage(name: str, command: Any) -> str:
    words = [name]
    for parameter in command.params:
        if _is_argument(parameter):
            words.append(parameter.metavar)
        elif parameter.required:
            words += [parameter.opts[0], parameter.opts[0].lstrip("-").upper()]
    if hasattr(command, "commands"):
        words.append("COMMAND")
    elif not all(map(_is_argument, command.params)):
        words.append("[FLAGS]")
    return " ".join(words)


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _flag(parameter: Any) -> Flag:
    if not parameter.help:
        raise ValueError(f"The parameter {parameter.opts[0]} has no help.")
    meaning, default = split_default(parameter.help)
    if parameter.envvar:
        meaning += f" The variable {code(parameter.envvar)} sets it too."
    if _is_argument(parameter):
        names, value = [parameter.metavar], _KINDS[parameter.type.name]
    else:
        names, value = [*parameter.opts, *parameter.secondary_opts], _value(parameter)
    return Flag(", ".join(map(code, names)), value, default or _default(parameter), meaning)


def _value(option: Any) -> str:
    kind = option.type
    if option.is_flag:
        return "switch"
    if option.metavar or hasattr(kind, "choices"):
        choices = option.metavar.split("|") if option.metavar else kind.choices
        return ", ".join(map(code, choices))
    name = _KINDS[kind.name.removesuffix(" range")]
    return with_range(name, getattr(kind, "min", None), getattr(kind, "max", None))


def _default(parameter: Any) -> str:
    default = parameter.default
    if parameter.required:
        return "required"
    if getattr(parameter, "is_flag", False):
        return "on" if default else "off"
    if default in (None, ""):
        return ""
    return str(default.value if isinstance(default, Enum) else default)
