"""Ollama's Modelfile, as the keys of an entry, and an entry as a Modelfile."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.catalog.ollama_settings import (
    Settings,
    ollama_parameters,
    settings_from_ollama,
    settings_over,
    unknown_parameter,
)
from tokenmill.catalog.schema import ModelEntry
from tokenmill.config.engine import draft_model_of
from tokenmill.config.models import NO_PROJECTOR
from tokenmill.config.suggestions import nearest
from tokenmill.contracts.errors import BadRequestError, ConfigError
from tokenmill.loaders.files import decode_text
from tokenmill.loaders.gguf.projector import is_projector
from tokenmill.loading.own_template import is_jinja_template
from tokenmill.system.files import is_written_as_path, read_start

_MOST_BYTES = 2**20
_KEYWORDS = (
    *("FROM", "SYSTEM", "PARAMETER", "ADAPTER", "DRAFT", "MESSAGE", "TEMPLATE"),
    *("LICENSE", "REQUIRES", "RENDERER", "PARSER"),
)
_ROLES = ("system", "user", "assistant")
_FIRST_WORD = re.compile(r'\s*([^\s"]*)\s*(.*)', re.DOTALL)
_QUOTED_BEFORE_COMMENT = re.compile(r'("""|")([^"]*)\1\s+#.*(?<!")')
_VERSION = re.compile(r"v?\d+(\.\d+){0,2}([-+]\S+)?")


@dataclass(frozen=True)
class _Instruction:
    line: int
    keyword: str
    name: str
    """A PARAMETER's name or a MESSAGE's role, in lower case."""
    value: str


class _LineError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_modelfile(path: Path) -> Settings:
    """Its fields have `model`: an absolute path, or else the name after FROM as it is written."""
    try:
        content = read_start(path, _MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"The Modelfile {path} cannot be read: {error.strerror}.") from None
    if len(content) > _MOST_BYTES:
        raise ConfigError(f"{path} has more than {_MOST_BYTES} bytes, so it is not a Modelfile.")
    try:
        settings = _settings(list(_instructions(decode_text(content))), path.absolute().parent)
    except UnicodeError as error:
        raise ConfigError(f"{path} {error}") from None
    except _LineError as error:
        raise ConfigError(f"{path}, {error}") from None
    if "model" not in settings.fields:
        raise ConfigError(f"{path} names no model. It needs a line such as FROM ./model.gguf.")
    return settings


def modelfile_text(entry: ModelEntry, source: str | None = None) -> str:
    """With a `source`, FROM names that, and the text has none of this machine's paths."""
    values = [("FROM", source or entry.model)]
    if source is None:
        if entry.mmproj not in (None, NO_PROJECTOR):
            values.append(("FROM", str(entry.mmproj)))
        values.append(("ADAPTER", os.fspath(entry.adapter or "")))
        values.append(("DRAFT", draft_model_of(entry.engine) or ""))
    if isinstance(entry.chat_template, str) and is_jinja_template(entry.chat_template):
        values.append(("TEMPLATE", entry.chat_template))
    values.append(("SYSTEM", entry.system or ""))
    values += [(f"PARAMETER {name}", str(value)) for name, value in ollama_parameters(entry)]
    values += [(f"MESSAGE {message.role}", message.content) for message in entry.messages]
    values.append(("LICENSE", entry.license or ""))
    return "".join(f"{start} {_quoted(value)}\n" for start, value in values if value)


def _quoted(value: str) -> str:
    is_plain = value == value.strip() and "\n" not in value and not value.startswith('"')
    return value if is_plain else f'"""{value}"""'


# From text to instructions


def _instructions(text: str) -> Iterator[_Instruction]:
    lines = enumerate(text.split("\n"), 1)
    for number, line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        word, rest = _first_word(line)
        keyword, name = word.upper(), ""
        if keyword not in _KEYWORDS:
            raise _LineError(number, _unknown_keyword(word or line.strip()))
        if keyword in ("PARAMETER", "MESSAGE"):
            name, rest = _first_word(rest)
        if not rest:
            start = f"{keyword} {name}".strip()
            raise _LineError(number, f"{start} needs a value on the same line, after a space.")
        yield _Instruction(number, keyword, name.lower(), _value(number, rest, lines))


def _first_word(text: str) -> tuple[str, str]:
    match = _FIRST_WORD.match(text)
    assert match is not None  # Each part may be empty.
    return match[1], match[2]


def _unknown_keyword(word: str) -> str:
    problem = f"{word[:40]!r} is not an instruction."
    if unknown_parameter(word.lower()) is None:
        return f"{problem} Write PARAMETER before it."
    if meant := nearest(word, _KEYWORDS):
        return f"{problem} The nearest is {meant}."
    return (
        f"{problem} A line starts with one of {', '.join(_KEYWORDS)}. "
        'Text of several lines goes between """ and """.'
    )


def _value(number: int, start: str, lines: Iterator[tuple[int, str]]) -> str:
    """A quoted value goes on to the first line that ends with its quote. There are no escapes."""
    if not start.startswith('"'):
        return start.strip()
    if commented := _QUOTED_BEFORE_COMMENT.fullmatch(start.strip()):
        return commented[2]
    quote = '"""' if start.startswith('"""') else '"'
    unclosed = _LineError(number, f"The {quote} is not closed. A line must end with it.")
    parts = [start.removeprefix(quote)]
    while not parts[-1].rstrip().endswith(quote):
        if (following := next(lines, None)) is None:
            raise unclosed
        parts.append(following[1])
    value = "\n".join(parts).rstrip().removesuffix(quote)
    # A quote that was left open ends at a later instruction's, and would swallow all between.
    if quote in value and any(_first_word(part)[0] in _KEYWORDS for part in parts[1:]):
        raise unclosed
    return value


# From instructions to settings


def _settings(instructions: list[_Instruction], folder: Path) -> Settings:
    settings = Settings()
    for instruction in instructions:
        try:
            own = _settings_of(instruction, settings.fields, folder)
        except BadRequestError as error:
            problem = str(error).partition(": ")[2]
            subject = f"{instruction.keyword} {instruction.name}".strip()
            raise _LineError(instruction.line, f"{subject}: {problem}") from None
        settings.fields = settings_over(settings.fields, own.fields)
        settings.notes += [note for note in own.notes if note not in settings.notes]
    return settings


def _settings_of(instruction: _Instruction, earlier: dict[str, Any], folder: Path) -> Settings:
    """As in Ollama, stops, messages and licenses add up. Of the others, the last one counts."""
    line, name, value = instruction.line, instruction.name, instruction.value
    match instruction.keyword:
        case "FROM" if is_projector(Path(path := _path_or_name(instruction, folder))):
            if "mmproj" in earlier:
                raise _LineError(line, "This is a second vision projector, and a model takes one.")
            return Settings({"mmproj": path})
        case "FROM" if "model" not in earlier:
            return Settings({"model": _path_or_name(instruction, folder)})
        case "FROM":
            raise _LineError(line, "This is a second FROM, and a Modelfile has one model.")
        case "ADAPTER" if "adapter" in earlier:
            raise _LineError(line, "This is a second ADAPTER, and a model takes one.")
        case "ADAPTER":
            return Settings({"adapter": _path_or_name(instruction, folder)})
        case "DRAFT":
            return Settings({"engine": {"additional_models": [_path_or_name(instruction, folder)]}})
        case "SYSTEM":
            return Settings({"system": value or None})
        case "TEMPLATE":
            return settings_from_ollama(template=value)
        case "LICENSE":
            return Settings({"license": "\n".join(filter(None, [earlier.get("license"), value]))})
        case "MESSAGE" if name not in _ROLES:
            raise _LineError(line, f"A MESSAGE's role is system, user or assistant, not {name!r}.")
        case "MESSAGE":
            messages = earlier.get("messages", [])
            messages.append({"role": name, "content": value})
            return Settings({"messages": messages})
        case "PARAMETER" if problem := unknown_parameter(name):
            raise _LineError(line, problem)
        case "PARAMETER" if name == "stop":
            stops = [*earlier.get("defaults", {}).get("stop", ()), value]
            return settings_from_ollama(parameters={name: stops})
        case "PARAMETER":
            return settings_from_ollama(parameters={name: _number_or_text(value)})
        case "REQUIRES" if not _VERSION.fullmatch(value):
            raise _LineError(line, "REQUIRES takes a version of Ollama, such as 0.14.0.")
        case "RENDERER" | "PARSER":
            return Settings(
                notes=[
                    "RENDERER and PARSER are not used. The model's chat template does their job."
                ]
            )
    return Settings()  # REQUIRES names a release of Ollama, which says nothing about ours.


def _number_or_text(value: str) -> int | float | str:
    """Validation then refuses text where a number belongs."""
    text = value.partition("#")[0].strip()
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text.lower()


def _path_or_name(instruction: _Instruction, folder: Path) -> str:
    """A relative path starts at the Modelfile."""
    if not (name := instruction.value):
        raise _LineError(instruction.line, f"{instruction.keyword} needs a name or a path.")
    path = os.path.normpath(folder / os.path.expanduser(name))
    if os.path.exists(path):
        return path
    is_file_name = name.lower().endswith(".gguf") and ":" not in name
    if is_written_as_path(name) or is_file_name:
        raise _LineError(instruction.line, f"{path} does not exist.")
    return name
