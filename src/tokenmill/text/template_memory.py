"""Bounds the memory of one rendering of a chat template.

Sizes count characters, and a fixed number for each item of a container.
"""

import re
import sys
from collections.abc import (
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    Sized,
    ValuesView,
)
from typing import Any, NoReturn

import jinja2
from jinja2.utils import Namespace

_LEAST_LIMIT = 16_000_000
_TIMES_THE_INPUT = 8
_ITEM = 8
_OBJECT = 64
_LEAST_SWEPT = 1_000_000
_NUMBER = re.compile("[0-9]{1,18}")

# Methods of strings and Jinja's filters, by how their result can outgrow their arguments.
_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes"}
_FOR_EACH_LINE = {"indent", "expandtabs", "wordwrap", "urlize"}
_SPLITTING = {"split", "rsplit", "splitlines", "wordcount", "title", "striptags"}
_LISTING = {"list", "sort", "unique", "groupby", "count_turns"}
_FORMATTING = {"format", "format_map", "%"}
_DUMPING = {"tojson", "pprint"}
# These hand on what they are given, and never write it out.
_SELECTING = {
    *("attr", "count", "d", "default", "first", "items", "last", "length"),
    *("map", "reject", "rejectattr", "reverse", "select", "selectattr"),
}


class MemoryBudget:
    """Knows each value that the template has built, and which of them it still holds.

    A total of all that was built would not do: templates extend one text turn by turn.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        given = written_size(variables, sys.maxsize)
        self._limit = _LEAST_LIMIT + _TIMES_THE_INPUT * given
        self._built: dict[int, Sized] = {}
        self._size = 0
        self._next_sweep = _LEAST_SWEPT
        self._pieces = 0

    def check(self, size: int) -> None:
        if size > self._limit:
            self._refuse()

    def check_written(self, value: object) -> None:
        """A list may hold one long value many times, and be small until it is written out."""
        self.check(written_size(value, self._limit))

    def check_call(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Refuse a filter, or a method of `subject`, whose result would be too large."""
        if name not in _SELECTING:
            self.check(_result_size(name, subject, arguments, self._limit))

    def count_piece(self) -> None:
        """A macro keeps a list of all pieces of its output."""
        self._pieces += 1
        self.check(self._pieces * _ITEM)

    def hold(self, value: Any) -> Any:
        """Count a value that the template has just built, and return it."""
        if isinstance(value, str | bytes | list | tuple | dict) and id(value) not in self._built:
            self._built[id(value)] = value
            self._size += _own_size(value)
            if self._size > self._next_sweep:
                self._sweep()
        return value

    def join(self, pieces: Iterable[str]) -> str:
        taken, size = [], 0
        for piece in pieces:
            size += len(piece)
            self.check(size)
            taken.append(piece)
        return str(self.hold("".join(taken)))

    def _sweep(self) -> None:
        """Forget the values that only this record refers to. Later ones may hold earlier ones."""
        self._built[0] = []
        unused = sys.getrefcount(self._built[0])
        for key in reversed(list(self._built)):
            if sys.getrefcount(self._built[key]) <= unused:
                del self._built[key]
        self._size = sum(map(_own_size, self._built.values()))
        self.check(self._size)
        self._next_sweep = self._size + max(_LEAST_SWEPT, self._size // 4)

    def _refuse(self) -> NoReturn:
        raise jinja2.TemplateError(f"what it builds is too long, with over {self._limit} bytes")


def _own_size(value: Sized) -> int:
    return _OBJECT + len(value) * (1 if isinstance(value, str | bytes) else _ITEM)


def written_size(value: object, most: int, indent: int = 0) -> int:
    """About the length of a value as text. Counting stops once that is over `most`."""
    size, unread = 0, [(value, 0)]
    while unread and size <= most:
        value, depth = unread.pop()
        size += depth * indent
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, int):
            size += value.bit_length() // 3
        elif items := _items_of(value):
            size += _ITEM * len(items)
            # Numbers need no visit of their own, and a request may bring millions.
            unread += [(item, depth + 1) for item in items if not _is_short(item)]
            size += indent * (depth + 1) * len(items)
    return size


def _is_short(value: object) -> bool:
    return type(value) is float or (type(value) is int and value.bit_length() <= 64)


def _items_of(value: object) -> Sequence[object]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Namespace):
        value = value._Namespace__attrs
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value) if isinstance(value, KeysView | ValuesView | ItemsView) else ()


def _result_size(name: str, subject: Any, arguments: Sequence[Any], most: int) -> int:
    """An estimate from above of what a filter or a method of a string builds."""
    numbers = [one for one in arguments if isinstance(one, int)]
    if name in _LISTING:
        if not isinstance(subject, str):
            return 0
        return len(subject) * (_ITEM if subject.isascii() else _OBJECT)
    widest = max([0, *numbers, *(len(one) for one in arguments if isinstance(one, str))])
    if name in _DUMPING:
        return written_size(subject, most, widest)
    size = written_size(subject, most)
    if name in _PADDING:
        return size + _ITEM * widest
    if name in _FORMATTING:
        return size + _formatted_size(subject, arguments, most)
    if name == "join":
        lengths = [len(one) for one in (subject, *arguments) if isinstance(one, Sized)]
        gaps = lengths[0] * max(lengths[1:], default=0) if lengths else 0
        return size + written_size(arguments, most) + gaps
    if name == "translate":
        return size * written_size(arguments, most)
    if not isinstance(subject, str | bytes):
        return size * (1 + widest) if name in ("replace", *_FOR_EACH_LINE) else size
    if name == "replace" and len(arguments) >= 2:
        return size + _count(subject, arguments[0]) * written_size(arguments[1], most)
    if name in _FOR_EACH_LINE:
        places = _count(subject, "\n") + 1 if name == "indent" else size
        return size + places * widest
    if name in _SPLITTING:
        separator = arguments[0] if arguments and isinstance(arguments[0], str) else None
        places = _count(subject, separator) if separator else size // _ITEM
        return size + _OBJECT * places
    return size


def _count(text: Any, part: Any) -> int:
    return int(text.count(part)) if type(part) is type(text) else len(text) + 1


def _formatted_size(format: Any, arguments: Sequence[Any], most: int) -> int:
    """Any field may take any argument. A width is in the format, or is itself an argument."""
    text = str(format)
    widths = [int(number) for number in _NUMBER.findall(text)]
    if "*" in text or re.search("[{][^}]*[{]", text):
        widths += _numbers_in(arguments)
    fields = text.count("%") + text.count("{")
    return fields * (max(widths, default=0) + written_size(arguments, most))


def _numbers_in(values: Sequence[Any], levels: int = 3) -> Iterator[int]:
    for value in values:
        if isinstance(value, int):
            yield abs(value)
        elif isinstance(value, str):
            yield from map(int, _NUMBER.findall(value))
        elif levels:
            yield from _numbers_in(_items_of(value), levels - 1)
