"""Reads text that arrives in pieces as if it were all there.

A parser is a generator over these methods, which yield whenever they need more text. So its
result cannot depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from tokenmill.contracts.errors import GenerationError
from tokenmill.text.stop_strings import unfinished_match

Value = TypeVar("Value")
Reading = Generator[None, None, Value]
Sink = Callable[[str], object]

WHITESPACE = " \t\r\n"
_SCALAR_END = re.compile(r"[\s,)\]}]")


class EndOfText(Exception):
    """The text ended where more had to follow."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and is not yet read."""
        self.has_ended = False

    def peek(self, *options: str) -> Reading[str | None]:
        """The first of the options that comes next. Nothing is read."""
        for option in options:
            while option.startswith(self.text) and option != self.text and not self.has_ended:
                yield
            if self.text.startswith(option):
                return option
        return None

    def take(self, *options: str) -> Reading[str | None]:
        option = yield from self.peek(*options)
        self._read(len(option or ""))
        return option

    def skip_space(self) -> Reading[None]:
        while (yield from self.take(*WHITESPACE)):
            pass

    def expect(self, *words: str) -> Reading[None]:
        """Read the words, with any whitespace before each."""
        for word in words:
            yield from self.skip_space()
            if (yield from self.take(word)):
                continue
            if self.has_ended:
                raise EndOfText
            raise GenerationError(f"The model wrote a malformed tool call: {word!r} is missing.")

    def copy_until(self, markers: Sequence[str], sink: Sink, trim: str = "") -> Reading[str | None]:
        """Pass on the text before the first marker, and read that. None if the text ends first.

        Characters of `trim` straight before the marker are dropped.
        """
        held: list[str] = []  # Characters of `trim`, set aside so that they are searched only once.
        while True:
            if found := [(self.text.find(m), m) for m in markers if m in self.text]:
                start, marker = min(found)
                sink("".join([*held, self._read(start)]).rstrip(trim))
                return self._read(len(marker))
            if self.has_ended:
                sink("".join([*held, self._read(len(self.text))]))
                return None
            piece = self._read(unfinished_match(self.text, markers))
            if certain := piece.rstrip(trim):
                sink("".join([*held, certain]))
                held.clear()
            if rest := piece[len(certain) :]:
                held.append(rest)
            yield

    def read_until(self, marker: str) -> Reading[str]:
        pieces: list[str] = []
        if not (yield from self.copy_until([marker], pieces.append)):
            raise EndOfText
        return "".join(pieces)

    def copy_json(self, sink: Sink) -> Reading[None]:
        """Pass on the text of one JSON value."""
        yield from self.skip_space()
        is_scalar = not (yield from self.peek("{", "[", '"'))
        find_end = _scalar_end if is_scalar else _Brackets().find_end
        while (end := find_end(self.text)) is None:
            sink(self._read(len(self.text)))
            if self.has_ended:
                raise EndOfText
            yield
        sink(self._read(end))

    def _read(self, count: int) -> str:
        piece, self.text = self.text[:count], self.text[count:]
        return piece


def _scalar_end(text: str) -> int | None:
    match = _SCALAR_END.search(text)
    return match.start() if match else None


class _Brackets:
    """Finds the end of a JSON string, array or object that is given piece by piece."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def find_end(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            else:
                self._depth += (character in "{[") - (character in "}]")
            if self._depth == 0 and not self._in_string:
                return index + 1
        return None
