"""Splits a reply into reasoning, content and calls of tools, as it arrives."""

import contextlib
from typing import Protocol

from tokenmill.contracts.errors import GenerationError
from tokenmill.contracts.reply_form import ReplyForm
from tokenmill.text.scanner import WHITESPACE, EndOfText, Reading, Scanner
from tokenmill.text.thinking import AFTER_THINKING, THINK_CLOSE, THINK_OPEN
from tokenmill.text.tool_formats.base import CallSink, ToolFormat
from tokenmill.text.tool_formats.registry import FORMATS


class ReplySink(CallSink, Protocol):
    def reasoning(self, text: str) -> None: ...

    def content(self, text: str) -> None: ...


def markers_of(form: ReplyForm) -> list[str]:
    """What the parser must see, even where it is a control token."""
    markers = [] if form.thinking == "off" else [THINK_OPEN, THINK_CLOSE]
    if form.tool_format is not None:
        format = FORMATS[form.tool_format]
        markers += [format.marker, *format.inner_markers]
    return markers


class ReplyParser:
    def __init__(self, form: ReplyForm, sink: ReplySink) -> None:
        self.is_thinking = form.thinking == "open"
        self._form = form
        self._sink = sink
        self._scanner = Scanner()
        self._reading = self._read_reply()

    def add(self, text: str) -> None:
        self._scanner.text += text
        next(self._reading)

    def finish(self) -> None:
        self._scanner.has_ended = True
        with contextlib.suppress(StopIteration, EndOfText):
            next(self._reading)

    def _read_reply(self) -> Reading[None]:
        scanner, form = self._scanner, self._form
        if form.thinking == "optional":
            # To a grammar, a line break already belongs to the answer.
            openings = [THINK_OPEN] if form.grammar else [THINK_OPEN, "\n" + THINK_OPEN]
            self.is_thinking = bool((yield from scanner.take(*openings)))
        if self.is_thinking:
            yield from scanner.take("\n")
            yield from scanner.copy_until([THINK_CLOSE], self._sink.reasoning, trim="\n")
            self.is_thinking = False
            yield from scanner.take(AFTER_THINKING, "\n")

        format = None if form.tool_format is None else FORMATS[form.tool_format]
        if format is not None and (yield from self._reach_calls(format)):
            yield from format.read(scanner, form.tools, self._sink)
            yield from scanner.skip_space()
            if not scanner.has_ended:
                raise GenerationError("The model wrote text after its tool calls.")
        else:
            yield from scanner.copy_until([], self._sink.content)

    def _reach_calls(self, format: ToolFormat) -> Reading[str | None]:
        scanner = self._scanner
        if not format.marker:
            names = [tool.name for tool in self._form.tools]
            return scanner.peek(*(text for name in names for text in format.openings(name)))
        if self._form.calls_follow_text:
            return scanner.copy_until([format.marker], self._sink.content, trim=WHITESPACE)
        return scanner.take(format.marker)
