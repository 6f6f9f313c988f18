"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    """Collects rules. Each method returns an expression to use in further ones."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self._control_ids = control_ids
        self._lines: dict[str, str] = {}
        self._names: dict[tuple[str, str, str], str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines.values()])

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def terminal(self, expression: str) -> str:
        return self._define("TERMINAL", expression)

    def declare(self) -> str:
        """The name of a rule that may refer to itself. It is empty until it is defined."""
        name = f"rule_{len(self._lines)}"
        self.define(name, '""')
        return name

    def define(self, name: str, expression: str, is_parametric: bool = False) -> None:
        self._lines[name] = f"{name}{'::_' if is_parametric else ''}: {expression}"

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(schema, ensure_ascii=False)}")

    def has_token(self, marker: str) -> bool:
        return marker in self._control_ids

    def marker(self, marker: str) -> str:
        """A control token where the model has one, and otherwise its spelling."""
        return f"<[{self._control_ids[marker]}]>" if self.has_token(marker) else literal(marker)

    def controls_in(self, text: str) -> list[str]:
        return [control for control in self._control_ids if control in text]

    def lazy(self, terminal: str) -> str:
        """The shortest text that a terminal matches."""
        return self._define("rule", self.terminal(terminal), "[lazy]")

    def _define(self, kind: str, expression: str, attributes: str = "") -> str:
        name = self._names.setdefault((kind, expression, attributes), f"{kind}_{len(self._lines)}")
        self._lines[name] = f"{name}{attributes}: {expression}"
        return name
