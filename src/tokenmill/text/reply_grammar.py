"""Puts reasoning, the answer and calls of tools together into the stages of one grammar."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tokenmill.contracts.reply_form import CallFormat, ReplyForm, Tool
from tokenmill.text.grammar.compiler import GrammarCompiler, Stage
from tokenmill.text.grammar.lark import ANY_TEXT, either, literal
from tokenmill.text.marker_patterns import marker_of, units
from tokenmill.text.thinking import starts_within_thoughts
from tokenmill.text.tool_formats.grammar import calls_grammar
from tokenmill.text.tool_formats.markup import Markup, containing, spelled


@dataclass(frozen=True)
class Calls:
    formats: tuple[CallFormat, ...]
    """The model's own comes first."""
    tools: Sequence[Tool]
    choice: Literal["none", "auto", "required"]
    parallel: bool


class ReplyGrammar:
    """`answer` is Lark, or None for free text. A reply without calls must have an answer."""

    def __init__(
        self, compiler: GrammarCompiler, form: ReplyForm, answer: str | None, calls: Calls | None
    ) -> None:
        self._compiler = compiler
        self._form = form
        self._answer = answer
        self._calls = calls

    def stages(self) -> list[Stage]:
        form, replies = self._form, self._replies()
        if form.thinking == "off":
            return replies
        closed = replies if self._answer is None else self._after_line_breaks(replies)
        markup = self._markup()
        through_close = markup.through(form.reasoning.close, is_exact_end=True)
        thoughts = [Stage(markup.lark.source(through_close), closed), *self._calls_in_thoughts()]
        if form.thinking == "open":
            return thoughts
        skipped = self._delimiter([form.reasoning.close], closed)
        return [self._delimiter([form.reasoning.open], thoughts), skipped, *replies]

    def _markup(self) -> Markup:
        return Markup(self._compiler.lark())

    def _delimiter(self, patterns: Sequence[str], then: list[Stage]) -> Stage:
        markup = self._markup()
        options = (markup.pattern(f" {pattern}", is_exact_end=True) for pattern in patterns)
        return Stage(markup.lark.source(either(options)), then)

    def _after_line_breaks(self, stages: list[Stage]) -> list[Stage]:
        """Up to two, which the parser drops."""
        one, two = (self._compiler.lark().source(literal("\n" * count)) for count in (1, 2))
        return [Stage(one, [Stage(one, stages), *stages]), Stage(two, stages), *stages]

    def _replies(self) -> list[Stage]:
        calls = self._calls
        if calls is None or calls.choice == "none":
            return self._answers()
        own, *others = calls.formats
        if calls.choice == "required":
            return [self._only_calls(calls, own)]
        after_text = {units(start) for start in own.starts_after_text}
        is_covered = self._answer is None and all(units(s) in after_text for s in own.starts)
        formats = others if is_covered else calls.formats
        return [*(self._only_calls(calls, format) for format in formats), *self._answers()]

    def _answers(self) -> list[Stage]:
        answer = Stage(self._answer or self._free_text())
        opens = self._form.answer.opens
        return [self._delimiter(opens, [answer]), answer] if opens else [answer]

    def _only_calls(self, calls: Calls, format: CallFormat) -> Stage:
        markup = self._markup()
        start = markup.any_of(f" {start}" for start in format.starts)
        return Stage(markup.lark.source(f"{start} {self._after_start(markup, calls, format)}"))

    def _after_start(self, markup: Markup, calls: Calls, format: CallFormat) -> str:
        rest = calls_grammar(markup, format, calls.tools, calls.parallel)
        if not format.allows_text_after or self._answer is not None:
            return rest
        # Text that started as another call does would swallow that call.
        markers = [marker_of(start) for start in format.starts_after_text]
        excluded = [f"{literal(marker[0])} {ANY_TEXT}" for marker in markers]
        text = markup.text([rf"/\s/ {ANY_TEXT}", *excluded, *map(containing, markers)])
        return f"{rest} {text}"

    def _calls_in_thoughts(self) -> list[Stage]:
        calls, markup = self._calls, self._markup()
        if calls is None or calls.choice == "none":
            return []
        own = calls.formats[0]
        if not (starts := starts_within_thoughts(own, self._form.reasoning)):
            return []
        rest = calls_grammar(markup, own, calls.tools, calls.parallel)
        return [Stage(markup.lark.source(f"{either(map(markup.through, starts))} {rest}"))]

    def _free_text(self) -> str:
        """Text that the parser takes for no call, and then any calls that may follow it."""
        calls, markup = self._calls, self._markup()
        assert calls is not None
        starts, closes = calls.formats[0].starts_after_text, self._form.answer.closes
        openings = _unmarked_openings(calls)
        markers = dict.fromkeys(map(marker_of, [*starts, *closes]))
        options = [markup.text([*openings, *map(containing, markers)])]
        options += [markup.through(close, excluded=openings) for close in closes]
        if starts and calls.choice != "none":
            start = either(markup.through(start, excluded=openings) for start in starts)
            options.append(f"{start} {self._after_start(markup, calls, calls.formats[0])}")
        return markup.lark.source(either(options))


def _unmarked_openings(calls: Calls) -> list[str]:
    """Terminals for the replies that start as calls do, although they have no marker."""
    names = either(literal(tool.name) for tool in calls.tools)
    markers = {marker_of(start) for start in calls.formats[0].starts_after_text}
    openings = []
    for format in calls.formats:
        if starts := [start for start in format.starts if marker_of(start) not in markers]:
            start = either(spelled(start, names) or '""' for start in starts)
            head = either(spelled(head, names) for head in format.heads)
            openings.append(f"{start} {head} {ANY_TEXT}")
    return openings
