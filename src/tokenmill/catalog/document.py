"""A YAML or JSON file that remembers the line of each value."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tokenmill.contracts.errors import ConfigError
from tokenmill.loaders.files import read_text
from tokenmill.text.nesting import is_nested_deeper

Steps = Sequence[int | str]

_DEEPEST = 40
_ESCAPED = re.compile(r"(\\\\)|\\ud[89ab]..\\ud[c-f]..", re.IGNORECASE)


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads 1e-3 as a number and 010 as ten, as YAML 1.2 does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)
_DECIMAL = re.compile(r"[-+]?[0-9][0-9_]*$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", _DECIMAL, list("-+0123456789"))


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int:
    if _DECIMAL.match(node.value):
        return int(node.value.replace("_", ""))
    return int(loader.construct_yaml_int(node))


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)


@dataclass(frozen=True)
class Document:
    path: Path
    content: Any
    root: yaml.Node

    def error(self, steps: Steps, problem: str) -> ConfigError:
        return ConfigError(f"{self.path}, line {self._line_of(steps)}: {problem}")

    def _line_of(self, steps: Steps) -> int:
        """The line of the deepest part of the path that the file has."""
        node, line = self.root, self.root.start_mark.line
        for step in steps:
            if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                node = node.value[step]
                line = node.start_mark.line
            elif isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    if key.value == str(step):
                        node, line = value, key.start_mark.line
        return int(line) + 1


def read_document(path: Path) -> Document:
    if not path.is_file():
        raise ConfigError(f"The model file {path} does not exist.")
    return document_of(read_text(path), path)


def document_of(text: str, path: Path) -> Document:
    text = text.removeprefix("\ufeff")  # A client may have kept a file's byte-order mark.
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text)
        # YAML takes neither JSON's tabs nor its pairs of escapes for one character.
        text = _ESCAPED.sub(lambda pair: pair[1] or json.loads(f'"{pair[0]}"'), text)
        text = text.replace("\t", " ")
    loader = _Loader(text)
    try:
        if (root := loader.get_single_node()) is None:
            raise ConfigError(f"{path} is empty.")
        _refuse_repeated_keys(path, root, set())
        _refuse_swallowed_values(path, text.splitlines(), root, set())
        content = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(f"{path} is not YAML: {str(error).splitlines()[0]}.") from None
    if is_nested_deeper(content, _DEEPEST):
        raise ConfigError(f"{path} is nested over {_DEEPEST} levels deep.")
    return Document(path, content, root)


def _syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> ConfigError:
    number = error.problem_mark.line if error.problem_mark else 0
    line = "".join(text.split("\n")[number : number + 1])
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if "\t" in line[: len(line) - len(line.lstrip())]:
        problem = "it is indented with a tab, and YAML needs spaces"
    return ConfigError(f"{path}, line {number + 1}: {problem}.")


def _refuse_repeated_keys(path: Path, node: yaml.Node, visited: set[yaml.Node]) -> None:
    """Raise for a repeated key, of which a YAML parser would silently keep the last."""
    if node in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(node)
    children = node.value
    if isinstance(node, yaml.MappingNode):
        children, keys = [value for _, value in node.value], set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in keys:
                line = key.start_mark.line + 1
                raise ConfigError(f"{path}, line {line}: {key.value} is given twice.")
            keys.add(str(key.value))
    for child in children:
        _refuse_repeated_keys(path, child, visited)


def _refuse_swallowed_values(
    path: Path, lines: Sequence[str], node: yaml.Node, visited: set[yaml.Node]
) -> None:
    """In `stop: ###` YAML sees a comment, in `stop: &END` an anchor, and in neither a value."""
    if node in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(node)
    pairs = node.value if isinstance(node, yaml.MappingNode) else [(None, v) for v in node.value]
    for key, value in pairs:
        if key is not None and value.value == "" and not value.style:
            line = "".join(lines[key.end_mark.line : key.end_mark.line + 1])
            rest = line[key.end_mark.column :].strip().removeprefix(":").strip()
            # A stop may well start with "# ". Elsewhere that is how a comment looks.
            if re.match(r"[#&]" if key.value == "stop" else r"#\S", rest):
                raise ConfigError(
                    f"{path}, line {key.end_mark.line + 1}: {key.value} has no value, because "
                    f"YAML does not read {rest} as text. Put it in quotes, or write null."
                )
        _refuse_swallowed_values(path, lines, value, visited)
