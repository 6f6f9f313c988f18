"""Reads text that arrives in pieces as if it were all there.

A parser is a generator over these methods, which yield whenever they need more text. So its
result cannot depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Collection, Generator, Sequence
from typing import TypeVar

from tokenmill.text.marker_patterns import ID, ID_REGEX, KEY, KEY_REGEX, NAME, units
from tokenmill.text.stop_strings import unfinished_match

Value = TypeVar("Value")
Reading = Generator[None, None, Value]
Sink = Callable[[str], object]

WHITESPACE = " \t\r\n"
_WORD = re.compile("[A-Za-z0-9.+-]*")
_FREE_HOLES = {ID: re.compile(ID_REGEX), KEY: re.compile(KEY_REGEX)}


class EndOfText(Exception):
    """The text ended where more had to follow."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and is not yet read."""
        self.has_ended = False
        self.history: list[str] | None = None
        """While it is a list, it gets all that is read."""
        # While `copy_until` waits and holds nothing back: its markers' first characters, its
        # `trim` and its sink.
        self._copying: tuple[set[str], str, Sink] | None = None

    def add(self, text: str) -> bool:
        """Take more text. Returns False if it went straight to a sink, and no reader need run."""
        if self._copying is not None and text:
            openings, trim, sink = self._copying
            if text[-1] not in trim and openings.isdisjoint(text):
                sink(text)
                return False
        self.text += text
        return True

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

    def put_back(self, text: str) -> None:
        """Undo the reading of the last text."""
        self.text = text + self.text
        if self.history is not None:
            self.history[-1] = self.history[-1].removesuffix(text)

    def match(self, patterns: Sequence[str], fillings: Collection[str] = ()) -> Reading[str | None]:
        """Read the first of the patterns that comes next, and return its name or key, if any."""
        longest_first = sorted(fillings, key=len, reverse=True)
        for pattern in patterns:
            if found := (yield from self._match(units(pattern), 0, longest_first)):
                self._read(found[0])
                return found[1]
        return None

    def _match(
        self, wanted: Sequence[str], at: int, fillings: Sequence[str]
    ) -> Reading[tuple[int, str] | None]:
        """Where the units end if they follow `at`, and what fills them. Nothing is read."""
        for index, unit in enumerate(wanted):
            while (yield from self._has(at)) and self.text[at] in WHITESPACE:
                at += 1
            if unit in (NAME, KEY):
                return (yield from self._fill(unit, wanted[index + 1 :], at, fillings))
            text = (yield from self._run(_FREE_HOLES[ID], at)) if unit == ID else unit
            if not text or not (yield from self._follows(text, at)):
                return None
            at += len(text)
        return at, ""

    def _fill(
        self, hole: str, rest: Sequence[str], at: int, fillings: Sequence[str]
    ) -> Reading[tuple[int, str] | None]:
        for filling in fillings:
            if (yield from self._follows(filling, at)) and (
                found := (yield from self._match(rest, at + len(filling), [filling]))
            ):
                return found[0], filling
        if hole == KEY and (unlisted := (yield from self._run(_FREE_HOLES[KEY], at))):
            found = yield from self._match(rest, at + len(unlisted), [unlisted])
            return (found[0], unlisted) if found else None
        return None

    def _has(self, index: int) -> Reading[bool]:
        while index >= len(self.text) and not self.has_ended:
            yield
        return index < len(self.text)

    def _follows(self, text: str, at: int) -> Reading[bool]:
        while not self.text.startswith(text, at):
            if self.has_ended or not text.startswith(self.text[at : at + len(text)]):
                return False
            yield
        return True

    def _run(self, regex: re.Pattern[str], at: int) -> Reading[str]:
        """The whole match of a repeated class of characters."""
        while True:
            run = match[0] if (match := regex.match(self.text, at)) else ""
            if at + len(run) < len(self.text) or self.has_ended:
                return run
            yield

    def copy_until(
        self, markers: Sequence[str], sink: Sink, trim: str = "", trimmed: Sink = len
    ) -> Reading[str | None]:
        """Pass on the text before the first marker, and read that. None if the text ends first.

        Characters of `trim` straight before the marker go to `trimmed`.
        """
        held: list[str] = []  # Characters of `trim`, set aside so that they are searched only once.
        copying = {marker[0] for marker in markers}, trim, sink
        while True:
            if found := [(self.text.find(m), m) for m in markers if m in self.text]:
                start, marker = min(found)
                text = "".join([*held, self._read(start)])
                sink(kept := text.rstrip(trim))
                trimmed(text[len(kept) :])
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
            self._copying = None if held or self.text or self.history is not None else copying
            yield
            self._copying = None

    def read_until(self, *markers: str) -> Reading[str]:
        pieces: list[str] = []
        if not (yield from self.copy_until(markers, pieces.append)):
            raise EndOfText
        return "".join(pieces)

    def read_word(self) -> Reading[str]:
        """A number or a constant. One that ends the text may be cut short."""
        word = yield from self._run(_WORD, 0)
        if len(word) == len(self.text):
            raise EndOfText
        return self._read(len(word))

    def read_string(self, quote: str) -> Reading[str]:
        """A string literal, with its quotes and escapes."""
        pieces: list[str] = []
        yield from self.copy_json(pieces.append, quote)
        return "".join(pieces)

    def copy_json(self, sink: Sink, quote: str = '"') -> Reading[None]:
        """Pass on the text of one JSON object, array or string."""
        yield from self.skip_space()
        brackets = _Brackets(quote)
        while (end := brackets.find_end(self.text)) is None:
            sink(self._read(len(self.text)))
            if self.has_ended:
                raise EndOfText
            yield
        sink(self._read(end))

    def _read(self, count: int) -> str:
        piece, self.text = self.text[:count], self.text[count:]
        if self.history is not None:
            self.history.append(piece)
        return piece


class _Brackets:
    """Finds the end of a JSON string, array or object that is given piece by piece."""

    def __init__(self, quote: str) -> None:
        self._quote = quote
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def find_end(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == self._quote:
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            else:
                self._depth += (character in "{[") - (character in "}]")
            if self._depth == 0 and not self._in_string:
                return index + 1
        return None
