"""Puts reasoning, the answer and calls of tools together into the stages of one grammar."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tokenmill.contracts.reply_form import CallFormat, ReplyForm, Tool
from tokenmill.text.grammar.compiler import GrammarCompiler, Stage
from tokenmill.text.grammar.lark import ANY_TEXT, either, literal
from tokenmill.text.marker_patterns import marker_of, units, word_break
from tokenmill.text.thinking import starts_within_thoughts
from tokenmill.text.tool_formats.grammar import calls_grammar
from tokenmill.text.tool_formats.markup import Markup, containing, spelled
from tokenmill.text.tool_formats.parser import arguments_sign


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
        options = []
        for pattern in patterns:
            space = literal(word_break(pattern))
            options.append(f"{markup.pattern(f' {pattern}', is_exact_end=True)} {space}")
        return Stage(markup.lark.source(either(options)), then)

    def _after_line_breaks(self, stages: list[Stage]) -> list[Stage]:
        """Allow up to two line breaks before the stages. The parser drops them."""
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
        unopened = Stage(self._answer or self._free_text(is_opened=False))
        if not (opens := self._form.answer.opens):
            return [unopened]
        opened = Stage(self._answer or self._free_text(is_opened=True))
        return [self._delimiter(opens, [opened]), unopened]

    def _only_calls(self, calls: Calls, format: CallFormat) -> Stage:
        markup = self._markup()
        start = markup.any_of(f" {start}" for start in format.starts)
        return Stage(markup.lark.source(f"{start} {self._after_start(markup, calls, format)}"))

    def _after_start(self, markup: Markup, calls: Calls, format: CallFormat) -> str:
        """Text may follow calls, or a model that wants to go on could only repeat its call.

        Where only one call is allowed, it ends the reply: a masked second would come garbled.
        """
        own, rest = calls.formats[0], calls_grammar(markup, format, calls.tools, calls.parallel)
        is_single = not (calls.parallel and format.separators)
        if is_single or own.ends_reply or self._answer is not None:
            return rest
        rule = markup.lark.declare()
        own_calls = rule if format is own else self._after_start(markup, calls, own)
        # The lexer is greedy, so text that started as the calls may go on would swallow them.
        openings = [f"{literal(unit)} {ANY_TEXT}" for unit in _continuations(format)]
        text = self._text(markup, calls, [rf"/\s/ {ANY_TEXT}", *openings], own_calls)
        markup.lark.define(rule, f"{rest} {text}")
        return rule

    def _calls_in_thoughts(self) -> list[Stage]:
        calls, markup = self._calls, self._markup()
        if calls is None or calls.choice == "none":
            return []
        own = calls.formats[0]
        if not (starts := starts_within_thoughts(own, self._form.reasoning)):
            return []
        rest = calls_grammar(markup, own, calls.tools, calls.parallel)
        return [Stage(markup.lark.source(f"{either(map(markup.through, starts))} {rest}"))]

    def _free_text(self, is_opened: bool) -> str:
        calls, markup = self._calls, self._markup()
        assert calls is not None
        may_call = calls.choice != "none" and calls.formats[0].starts_after_text
        own_calls = self._after_start(markup, calls, calls.formats[0]) if may_call else None
        openings = [] if is_opened else _unmarked_openings(calls)
        return markup.lark.source(self._text(markup, calls, openings, own_calls))

    def _text(
        self, markup: Markup, calls: Calls, excluded: Sequence[str], own_calls: str | None
    ) -> str:
        """Text that the parser takes for no call, and then any calls that may follow it."""
        starts, closes = calls.formats[0].starts_after_text, self._form.answer.closes
        markers = dict.fromkeys(map(marker_of, [*starts, *closes]))

        def through(pattern: str) -> str:
            others = [containing(other) for other in markers if other not in marker_of(pattern)]
            return markup.through(pattern, excluded=[*excluded, *others])

        options = [markup.text([*excluded, *map(containing, markers)]), *map(through, closes)]
        if starts and own_calls is not None:
            options.append(f"{either(map(through, starts))} {own_calls}")
        return either(options)


def _continuations(format: CallFormat) -> list[str]:
    """The units with which calls may go on where they could also have ended."""
    following: list[str] = []
    for end in map(units, format.ends):
        for longer in map(units, (*format.separators, *format.ends)):
            if longer[: len(end)] == end:
                following += longer[len(end) : len(end) + 1]
    return list(dict.fromkeys(following))


def _unmarked_openings(calls: Calls) -> list[str]:
    """Terminals for the replies that start as calls do, although they have no marker."""
    names = either(literal(tool.name) for tool in calls.tools)
    markers = {marker_of(start) for start in calls.formats[0].starts_after_text}
    openings = []
    for format in calls.formats:
        if starts := [start for start in format.starts if marker_of(start) not in markers]:
            start = either(spelled(start, names) or '""' for start in starts)
            head = either(spelled(head + arguments_sign(format), names) for head in format.heads)
            openings.append(f"{start} {head} {ANY_TEXT}")
    return openings
