"""Writes patterns as Lark expressions, with control tokens where the model has them."""

import re
from collections.abc import Iterable, Sequence

from tokenmill.text.grammar.lark import ANY_TEXT, Lark, either, literal
from tokenmill.text.marker_patterns import (
    ID,
    ID_REGEX,
    KEY,
    NAME,
    is_tag,
    marker_of,
    spaced_units,
    units,
)

_SPACE = r"[ \t\r\n]"
# Enough for an indented list. A bound keeps a model from getting lost in whitespace.
_LONGEST_GAP = 12


class Markup:
    def __init__(self, lark: Lark) -> None:
        self.lark = lark
        self.gap = lark.terminal(f"/{_SPACE}{{1,{_LONGEST_GAP}}}/") + "?"
        self._splits: dict[str, list[str]] = {}

    def pattern(self, pattern: str, filling: str = "", is_exact_end: bool = False) -> str:
        """`filling` is the expression for a name or a key. Whitespace may stand around markers."""
        parts: list[str] = []
        previous, was_marker, is_spaced = "", False, False
        for index, piece in enumerate(self._split(pattern)):
            is_control = index % 2 == 1
            for unit, has_space in [(piece, False)] if is_control else spaced_units(piece):
                is_marker = is_control or is_tag(unit)
                if has_space and _is_word(previous) and _is_word(unit):
                    parts.append('" "')
                elif has_space or is_spaced or is_marker or was_marker or _is_loose(previous, unit):
                    parts.append(self.gap)
                parts.append(self.lark.marker(unit) if is_control else self._unit(unit, filling))
                previous, was_marker, is_spaced = unit, is_marker, False
            is_spaced |= piece[-1:].isspace()
        if not is_exact_end and (is_spaced or was_marker or previous == ":"):
            parts.append(self.gap)
        return " ".join(parts) or '""'

    def any_of(self, patterns: Iterable[str], filling: str = "") -> str:
        return self.lark.rule(either(self.pattern(pattern, filling) for pattern in patterns))

    def text(self, excluded: Sequence[str]) -> str:
        """Any text but that of the `excluded` terminals."""
        return self.lark.terminal(_but("/(?s:.+)/", excluded)) + "?"

    def through(
        self,
        pattern: str,
        filling: str = "",
        excluded: Sequence[str] = (),
        is_exact_end: bool = False,
    ) -> str:
        """Any text up to the pattern's first marker, and then the pattern."""
        pattern, marker = pattern.lstrip(), marker_of(pattern)
        before = self._split(pattern)[0]
        if len(before) >= len(marker):
            text = self.lark.lazy(_but(f"({ANY_TEXT} {literal(marker)})", excluded))
        elif before:
            ending = f"({ANY_TEXT} {literal(before)})"
            text = self.lark.terminal(_but(ending, [*excluded, containing(marker)]))
        else:
            text = self.text([*excluded, containing(marker)])
        return f"{text} {self._rest(pattern, filling, is_exact_end)}"

    def after(self, terminal: str, may_be_empty: bool, pattern: str, filling: str) -> str:
        """The text of a terminal, straight before a pattern with its usual whitespace."""
        stripped = pattern.lstrip()
        length = min(len(self._split(stripped)[0]), len(marker_of(stripped)))
        start = pattern[: len(pattern) - len(stripped) + length]
        nonempty = self.lark.terminal(f"({terminal} {literal(start)}) & /(?s:.+)/")
        optional = "?" if may_be_empty and not start else ""
        return f"{nonempty}{optional} {self._rest(stripped, filling, True)}"

    def _rest(self, pattern: str, filling: str, is_exact_end: bool) -> str:
        """A pattern from its first control token or from its marker's end, whichever is first."""
        marker, (before, *others) = marker_of(pattern), self._split(pattern)
        if len(before) < len(marker):
            written = self.pattern(pattern[len(before) :], filling, is_exact_end)
            return written[written.index(self.lark.marker(others[0])) :]
        rest = pattern[len(marker) :]
        has_gap = is_tag(units(marker)[-1]) and (rest.strip() or not is_exact_end)
        return f"{self.gap if has_gap else ''} {self.pattern(rest, filling, is_exact_end)}"

    def _split(self, pattern: str) -> list[str]:
        """Text and control tokens by turns."""
        if pattern not in self._splits:
            present = sorted(self.lark.controls_in(pattern), key=len, reverse=True)
            splitter = f"({'|'.join(map(re.escape, present))})" if present else "(?!)"
            self._splits[pattern] = re.split(splitter, pattern)
        return self._splits[pattern]

    def _unit(self, unit: str, filling: str) -> str:
        if unit == ID:
            return self.lark.terminal(f"/{ID_REGEX}/")
        return filling if unit in (NAME, KEY) else literal(unit)


def containing(marker: str) -> str:
    return f"{ANY_TEXT} {literal(marker)} {ANY_TEXT}"


def spelled(pattern: str, names: str) -> str:
    """A terminal for all the texts that a parser takes for the pattern."""
    holes = {NAME: names, ID: f"/{ID_REGEX}/"}
    return " ".join(f"/{_SPACE}*/ {holes.get(unit) or literal(unit)}" for unit in units(pattern))


def _but(terminal: str, excluded: Sequence[str]) -> str:
    return f"{terminal} & ~{either(excluded)}" if excluded else terminal


def _is_word(unit: str) -> bool:
    return unit[-1:].isalnum()


def _is_loose(previous: str, unit: str) -> bool:
    """Whether JSON or Python allows whitespace here."""
    opens_value = previous in ("{", "[", ",", ":") and unit in ('"', "{")
    return opens_value or unit in ("}", "]")
