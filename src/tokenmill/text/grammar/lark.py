"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

ANY_TEXT = "/(?s:.*)/"
NEWLINE = r'"\n"'


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def repeated(item: str, separator: str, more_than_once: bool) -> str:
    return f"{item} ({separator} {item})*" if more_than_once else item


class Lark:
    """Collects rules. Each method returns an expression to use in further ones."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self._control_ids = control_ids
        self._lines: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(schema, ensure_ascii=False)}")

    def has_token(self, marker: str) -> bool:
        return marker in self._control_ids

    def marker(self, marker: str) -> str:
        """A control token where the model has one, and otherwise its spelling."""
        return f"<[{self._control_ids[marker]}]>" if self.has_token(marker) else literal(marker)

    def text_without(self, marker: str) -> str:
        return self._text(f"{ANY_TEXT} {literal(marker)} {ANY_TEXT}")

    def text_not_starting(self, openings: Iterable[str]) -> str:
        return self._text(f"{either(map(literal, openings))} {ANY_TEXT}")

    def text_through(self, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        if self.has_token(marker):
            return f"{self.text_without(marker)} {self.marker(marker)}"
        return self._define("rule", f"{ANY_TEXT} {literal(marker)}", "[lazy]")

    def _text(self, excluded: str) -> str:
        return self._define("TEXT", f"/(?s:.+)/ & ~({excluded})") + "?"

    def _define(self, kind: str, expression: str, attributes: str = "") -> str:
        name = f"{kind}_{len(self._lines)}"
        self._lines.append(f"{name}{attributes}: {expression}")
        return name
