"""Splits a reply into reasoning, content and calls of tools, as it arrives."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Protocol

from tokenmill.contracts.errors import GenerationError
from tokenmill.contracts.reply_form import ReplyForm
from tokenmill.text.marker_patterns import marker_of, word_break
from tokenmill.text.scanner import WHITESPACE, EndOfText, Reading, Scanner
from tokenmill.text.thinking import starts_within_thoughts
from tokenmill.text.tool_formats.parser import CallParser, CallSink, malformed


class ReplySink(CallSink, Protocol):
    def reasoning(self, text: str) -> None: ...

    def content(self, text: str) -> None: ...


def markup_of(form: ReplyForm) -> str:
    """All the patterns of a form. The parser must see the control tokens that they spell."""
    reasoning = () if form.thinking == "off" else astuple(form.reasoning)
    formats = (reasoning, astuple(form.answer), *map(astuple, form.call_formats))
    return "\0".join(_strings(formats))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _strings(item)


class _HeldCalls:
    def __init__(self) -> None:
        self.calls: list[tuple[str, list[str]]] = []

    def start_call(self, name: str) -> None:
        self.calls.append((name, []))

    def arguments(self, text: str) -> None:
        self.calls[-1][1].append(text)


class ReplyParser:
    def __init__(self, form: ReplyForm, sink: ReplySink) -> None:
        self.is_thinking = form.thinking == "open"
        self._form = form
        self._sink = sink
        self._scanner = Scanner()
        self._parsers = [CallParser(self._scanner, own, form.tools) for own in form.call_formats]
        self._has_content = False
        self._reading = self._read_reply()

    def add(self, text: str) -> None:
        if self._scanner.add(text):
            next(self._reading)

    def finish(self) -> None:
        self._scanner.has_ended = True
        with contextlib.suppress(StopIteration, EndOfText):
            next(self._reading)

    def _read_reply(self) -> Reading[None]:
        scanner, form = self._scanner, self._form
        if form.thinking == "optional":
            self.is_thinking = yield from self._passes([form.reasoning.open])
        if self.is_thinking:
            yield from self._read_thoughts()
        elif form.thinking == "optional" and (yield from self._passes([form.reasoning.close])):
            yield from scanner.take("\n\n", "\n")
        for parser in self._parsers:
            if (name := (yield from parser.name_after(parser.format.starts))) is not None:
                yield from self._read_calls(parser, name)
                break
        else:
            yield from self._skip_answer_opening()
        yield from self._read_answer()

    def _skip_answer_opening(self) -> Reading[None]:
        scanner = self._scanner
        for opening in self._form.answer.opens:
            history = scanner.history = []
            is_found = yield from self._passes([opening])
            scanner.history = None
            if is_found and (yield from scanner.take(word_break(opening))) is not None:
                return
            scanner.put_back("".join(history))

    def _passes(self, patterns: Sequence[str]) -> Reading[bool]:
        return (yield from self._scanner.match(patterns)) is not None

    def _read_thoughts(self) -> Reading[None]:
        scanner, format = self._scanner, self._form.reasoning
        close = marker_of(format.close)
        starts = [
            s for own in self._form.call_formats[:1] for s in starts_within_thoughts(own, format)
        ]
        yield from scanner.take("\n")
        while True:
            markers = [close, *map(marker_of, starts)]
            space: list[str] = []
            marker = yield from scanner.copy_until(
                markers, self._sink.reasoning, "\n", space.append
            )
            self.is_thinking = False
            if marker is None:
                return
            scanner.put_back(marker)
            if marker == close:
                break
            if (yield from self._read_last_calls(starts)):
                return
            self._sink.reasoning("".join(space))
            self.is_thinking, starts = True, []  # The grammar follows only the first such marker.
        if not (yield from self._passes([format.close])):
            if scanner.has_ended:
                raise EndOfText
            yield from scanner.take(close)
        yield from scanner.take("\n\n", "\n")

    def _read_last_calls(self, starts: Sequence[str]) -> Reading[bool]:
        """Calls within thoughts count only if they end the reply. Otherwise nothing is read."""
        scanner, parser, held = self._scanner, self._parsers[0], _HeldCalls()
        history = scanner.history = []
        is_last = False
        with contextlib.suppress(EndOfText, GenerationError):
            if (name := (yield from parser.name_after(starts))) is not None:
                yield from parser.read(name, held)
                is_last = yield from self._is_at_end()
        scanner.history = None
        if not is_last:
            scanner.put_back("".join(history))
            return False
        for name, pieces in held.calls:
            self._sink.start_call(name)
            self._sink.arguments("".join(pieces))
        return True

    def _is_at_end(self) -> Reading[bool]:
        yield from self._scanner.skip_space()
        return not self._scanner.text

    def _read_answer(self) -> Reading[None]:
        scanner, form, content = self._scanner, self._form, self._content
        starts = self._parsers[0].format.starts_after_text if self._parsers else ()
        if not form.calls_follow_text:
            if scanner.has_ended and scanner.text.lstrip().startswith(
                tuple(map(marker_of, starts))
            ):
                raise EndOfText  # The reply was cut off within the head of a call.
            starts = ()
        closers = [marker_of(close) for close in form.answer.closes]
        markers = [*map(marker_of, starts), *closers]
        space: list[str] = []
        while marker := (
            yield from scanner.copy_until(
                markers, content, WHITESPACE * bool(markers), space.append
            )
        ):
            scanner.put_back(marker)
            if starts and (name := (yield from self._parsers[0].name_after(starts))) is not None:
                yield from self._read_calls(self._parsers[0], name, space.pop())
                continue
            history = scanner.history = []
            is_closed = (yield from self._passes(form.answer.closes)) and (
                yield from self._is_at_end()
            )
            scanner.history = None
            if is_closed or scanner.has_ended:
                return
            if marker not in closers:
                raise malformed()
            scanner.put_back("".join(history))
            content(space.pop() + ((yield from scanner.take(marker)) or ""))

    def _read_calls(self, parser: CallParser, name: str, space_before: str = "") -> Reading[None]:
        """Whitespace around the calls stays only where it parts two texts."""
        scanner = self._scanner
        yield from parser.read(name, self._sink)
        space_after = scanner.history = []
        is_last = yield from self._is_at_end()
        scanner.history = None
        if is_last or scanner.has_ended:
            raise EndOfText
        if self._has_content:
            scanner.put_back("".join(space_after) or space_before)

    def _content(self, text: str) -> None:
        self._has_content |= bool(text)
        self._sink.content(text)
