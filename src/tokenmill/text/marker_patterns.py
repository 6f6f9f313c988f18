"""Patterns: what a template writes around names and values, with holes for the parts that vary.

A pattern is a sequence of units: tags, words, holes and single other characters. Whitespace
between units only shows the usual layout, and comparisons ignore it.
"""

import re
from functools import lru_cache

# Unicode reserves these for a program's internal use.
NAME, KEY, ID = "\ufde0", "\ufde1", "\ufde2"
ID_REGEX = "[A-Za-z0-9_-]{1,64}"
KEY_REGEX = "[A-Za-z0-9_.-]{1,64}"
"""The keys that an argument may have where its schema does not list it."""

_HOLES = NAME + KEY + ID
_TAG = re.compile(rf"<[^\s<>={_HOLES}]+>|\[/?[A-Z][A-Z_ ]+\]|◁/?\w+▷")
_UNIT = re.compile(rf'{_TAG.pattern}|<[^\s<>="{_HOLES}]+|\w+|\S')


@lru_cache(4096)
def units(pattern: str) -> tuple[str, ...]:
    return tuple(_UNIT.findall(pattern))


def spaced_units(pattern: str) -> list[tuple[str, bool]]:
    """Each unit, and whether whitespace precedes it."""
    return [(m[0], pattern[: m.start()][-1:].isspace()) for m in _UNIT.finditer(pattern)]


def is_tag(unit: str) -> bool:
    return _TAG.fullmatch(unit) is not None


def marker_of(pattern: str) -> str:
    """The start of a pattern that tells it from free text, or nothing if it has no such start."""
    fixed = re.split(f"[{_HOLES}]", pattern)[0]
    if tag := _TAG.search(fixed):
        return fixed[: tag.end()].strip()
    return re.split(r"[\[{]", fixed)[0].strip()


def word_break(pattern: str) -> str:
    """The whitespace character that ends a pattern's last word, and so cannot be left out."""
    match = re.search(r"\w(\s)\s*\Z", pattern)
    return match[1] if match else ""


def shared_start(first: str, *others: str) -> str:
    """The longest start of `first` that the others have too."""
    ends = [0, *(match.end() for match in _UNIT.finditer(first))]
    return first[: ends[min(_agreement(units(first), units(other)) for other in others)]]


def shared_end(first: str, other: str) -> str:
    starts = [*(match.start() for match in _UNIT.finditer(first)), len(first)]
    return first[starts[-1 - _agreement(units(first)[::-1], units(other)[::-1])] :]


def _agreement(first: tuple[str, ...], other: tuple[str, ...]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, other, strict=False)) if a != b)
    return next(differing, min(len(first), len(other)))


def has_end(text: str, end: str) -> bool:
    return units(shared_end(text, end)) == units(end)


def without_start(text: str, start: str) -> str:
    """The text is returned whole unless it has all of `start`."""
    shared = shared_start(text, start)
    return text[len(shared) :] if units(shared) == units(start) else text


def without_end(text: str, end: str) -> str:
    return text.removesuffix(shared_end(text, end)) if has_end(text, end) else text
