"""Derives how a model marks thoughts, answers and calls, by comparing sample turns."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

from tokenmill.contracts.reply_form import (
    AnswerFormat,
    CallFormat,
    KeywordFormat,
    ReasoningFormat,
    Slot,
)
from tokenmill.text.marker_patterns import (
    ID,
    KEY,
    NAME,
    has_end,
    is_tag,
    marker_of,
    shared_end,
    shared_start,
    units,
    without_end,
    without_start,
)
from tokenmill.text.tool_formats import known
from tokenmill.text.tool_formats.samples import DESCRIPTION, KEYS, TEXT, THOUGHT, Samples

_NUMBER, _STRING = "7070", "zqValue"
_ONE = {KEYS[0]: int(_NUMBER)}
_JSON = re.compile(rf'\{{\s*"{KEY}"\s*:\s*{_NUMBER}\s*\}}')
_SPELLINGS = ((70.5, r"70\.5"), (True, "[Tt]rue"), (None, "null|None"))
_CONTAINERS: tuple[tuple[object, str], ...] = (([70], r"\[\s*70\s*\]"), ({}, r"\{\s*\}"))
# Mistral's templates write ids that the models mostly leave out.
_OPTIONAL_ID = re.compile(rf',\s*"id":\s*"{ID}"|\[CALL_ID\]{ID}')


class Derivation:
    """Every part is derived on first use, so a chat without tools renders only a few samples."""

    def __init__(
        self, samples: Samples, named_reasoning: Callable[[], ReasoningFormat | None]
    ) -> None:
        """`named_reasoning` serves where the template shows no thoughts."""
        self._samples = samples
        self._named_reasoning = named_reasoning

    @cached_property
    def reasoning(self) -> ReasoningFormat | None:
        return self._shown_reasoning() or self._named_reasoning()

    @cached_property
    def answer(self) -> AnswerFormat:
        before, found, after = self._text_turn.partition(TEXT)
        if not found:
            return AnswerFormat()
        opens = [self._reply_start(before)]
        preamble, _, rest = self._samples.turn(_ONE, text=TEXT).partition(TEXT)
        if NAME in rest and NAME not in preamble:
            opens.append(self._reply_start(preamble))
        if self._uses_channels:
            opens += known.CHANNEL_ANSWERS
        closes = [close for close in self._samples.endings(after) if _starts_with_tag(close)]
        if "".join(known.RESPONSE_TAGS) in self._samples.whole_prompt_to_think:
            opens.append(known.RESPONSE_TAGS[0])
            closes.append(known.RESPONSE_TAGS[1])
        return AnswerFormat(_marked(opens), _marked(closes))

    @cached_property
    def lists_tools(self) -> bool:
        return DESCRIPTION in self._samples.whole_prompt

    @cached_property
    def shown_calls(self) -> CallFormat | None:
        """The format in which the template writes earlier calls."""
        if self._uses_channels:
            return known.CHANNELS
        before, found, call = self._call_turn.partition(NAME)
        layout = self._layout(NAME + call) if found else None
        if layout is None:
            return None
        start = self._reply_start(before)
        if self._samples.has_end_token(start):
            return None  # The model would stop before its call.
        if layout.keywords is None and units(start + layout.heads[0]) in known.BARE_OPENINGS:
            return known.BARE_JSON
        starts = [start]
        if self.reasoning and self.reasoning.is_message and self.answer.opens:
            # Such a template may put an empty message first, which its model would not write.
            starts.append(without_start(start, self.answer.opens[0] + self.reasoning.close))
        format = self._beside_text(replace(layout, starts=tuple(dict.fromkeys(starts))))
        return _with_optional_wrapper(format)

    @cached_property
    def calls(self) -> CallFormat | None:
        """None if the template neither shows calls nor names their format."""
        if self.shown_calls is None and self.lists_tools:
            return known.named_in(self._samples.whole_prompt)
        return self.shown_calls

    # Thoughts, and where a reply starts

    @cached_property
    def _text_turn(self) -> str:
        return self._samples.turn(text=TEXT)

    @cached_property
    def _call_turn(self) -> str:
        return self._samples.turn(_ONE)

    @cached_property
    def _thought_turns(self) -> list[str]:
        """Some templates show thoughts only before an answer, and others only before calls."""
        turns = self._samples.turn(text=TEXT, thinks=True), self._samples.turn(_ONE, thinks=True)
        return [turn for turn in turns if re.search(f"(?s){THOUGHT}.*({TEXT}|{NAME})", turn)]

    @cached_property
    def _prompts(self) -> list[str]:
        return [self._samples.prompt(thinks) for thinks in (True, False)]

    @cached_property
    def _header(self) -> str:
        """From the user's text to where every reply starts."""
        thinking, plain = self._prompts
        # GLM switches thoughts off with a word that it appends to the user's text.
        others = [plain] if shared_start(thinking, plain) else []
        return shared_start(thinking, self._text_turn, *self._thought_turns, *others)

    @property
    def _uses_channels(self) -> bool:
        return known.CHANNEL_ANSWERS[0] in self._text_turn

    def _shown_reasoning(self) -> ReasoningFormat | None:
        if not self._thought_turns:
            return None
        before = self._thought_turns[0].partition(THOUGHT)[0]
        opening = without_start(before, self._header).strip()
        closing = self._closing()
        in_prompt = without_end(without_start(self._prompts[0], self._header), closing)
        opening = opening or in_prompt.strip()
        if not opening and units(before) and is_tag(units(before)[-1]):
            opening = units(before)[-1]  # Every turn has it, and so it was taken for the header.
        if not opening or not marker_of(closing):
            return None
        return ReasoningFormat(opening, closing, is_message=has_end(self._header, closing))

    def _closing(self) -> str:
        after = (turn.partition(THOUGHT)[2] for turn in self._thought_turns)
        first, *others = (re.split(f"{TEXT}|{NAME}", text)[0] for text in after)
        if TEXT not in self._thought_turns[0]:
            return marker_of(first)
        answer_start = without_start(self._text_turn.partition(TEXT)[0], self._header)
        alone = without_end(first, answer_start).strip()
        if alone and units(alone) != units(first):
            return alone
        return shared_start(first, first, *others).strip()

    def _reply_start(self, before: str) -> str:
        """A turn's start, less the header and the delimiters of empty thoughts."""
        reasoning = self.reasoning or ReasoningFormat()

        role = without_end(self._header, reasoning.open)  # Nemotron repeats it before calls.

        def reduced(text: str) -> str:
            for start in (self._header, reasoning.open, reasoning.close, role):
                text = without_start(text, start)
            return text

        start = reduced(before)
        # A prompt may have instructions before the header's last tag, as Command R+'s does.
        for last in units(reduced(self._prompts[0]))[-1:]:
            start = start.rpartition(last)[2]
        return start

    # Calls

    def _layout(self, call: str) -> CallFormat | None:
        """All that follows the first name. `call` starts with that name."""
        two = self._from_name(self._samples.turn(_ONE, _ONE))
        keywords = None
        if arguments := _JSON.search(call):
            head, end = call[: arguments.start()], call[arguments.end() :]
            between = _JSON.split(two)[1:-1]
        elif found := self._keywords(call):
            head, keywords, end = found
            close = keywords.values[0].close
            between = [without_start(text, close) for text in two.split(_NUMBER)[1:-1]]
        else:
            return None
        separators = [text.partition(NAME)[0] for text in between if NAME in text]
        return CallFormat(
            starts=(),
            heads=_with_optional_id([head]),
            ends=_with_optional_id(self._samples.endings(end)),
            separators=_with_optional_id(
                text for text in separators if not self._samples.has_end_token(text)
            ),
            keywords=keywords,
        )

    def _keywords(self, call: str) -> tuple[str, KeywordFormat, str] | None:
        """The head, the arguments' format and the end of a call that has no JSON object."""
        pair = self._from_name(self._samples.turn(dict.fromkeys(KEYS, int(_NUMBER))))
        if KEY not in call or pair.count(_NUMBER) != len(KEYS):
            return None
        before, between, after = pair.split(_NUMBER)
        close = shared_start(between, after)
        between, end = between[len(close) :], without_start(after, close)
        opening = shared_end(before, between)
        head = before.removesuffix(opening)
        if KEY not in opening or NAME not in head:
            return None

        def slot(value: object, spelling: str) -> Slot | None:
            text = self._from_name(self._samples.turn({KEYS[0]: value}))
            parts = re.fullmatch(f"(?s)(.*)(?:{spelling})(.*)", without_start(text, head))
            if parts is None or not has_end(parts[2], end):
                return None
            return Slot(parts[1].lstrip(), without_end(parts[2], end).rstrip())

        number = Slot(opening, close)
        others = (slot(*sample) for sample in (*_SPELLINGS, *_CONTAINERS))
        typed = [other for other in others if other and units(other.close) == units(close)]
        text = slot(_STRING, _STRING)
        if text is None:
            return None
        quote = without_start(text.open, opening).strip()
        if quote and units(text.close) == units(quote + close):
            text, quote = None, "'" if quote == '"' else quote
        elif not marker_of(text.close):
            return None
        else:
            listed = self._samples.turn({KEYS[0]: [_STRING]})
            quote = "'" if f"'{_STRING}'" in listed else '"'
        escaped = text and slot(f"{_STRING} <\n& {_STRING}", f"{_STRING} <\n& {_STRING}")
        values, separator = tuple(dict.fromkeys([number, *typed])), without_end(between, opening)
        escaped = None if escaped == text else escaped
        return head, KeywordFormat(values, text, separator, quote, escaped), end

    def _beside_text(self, format: CallFormat) -> CallFormat:
        after = self._samples.turn(_ONE, text=TEXT).partition(TEXT)[2]
        starts = [format.starts[0]]
        bridge = after.partition(NAME)[0]
        if NAME in after and not self._samples.has_end_token(bridge):
            starts = [bridge]
        elif self.answer.opens and not any(map(is_tag, units(starts[0]))):
            # Each call is a message, so the start needs the header that precedes later calls.
            starts = [without_start(text, format.ends[0]) for text in format.separators]
        return replace(format, starts_after_text=_marked(starts))

    @staticmethod
    def _from_name(turn: str) -> str:
        return NAME + turn.partition(NAME)[2]


def _with_optional_wrapper(format: CallFormat) -> CallFormat:
    """Where a call is an XML element within another, models often leave out the outer tags."""
    start, end = format.starts[0], format.ends[0]
    opening, closing = "".join(units(start)[:1]), "".join(units(end)[-1:])
    inner_start, inner_end = without_start(start, opening).lstrip(), without_end(end, closing)
    is_wrapped = is_tag(opening) and closing == opening.replace("<", "</", 1)
    if not is_wrapped or not inner_start.startswith("<"):
        return format
    ends = (*format.ends, inner_end)
    between = [own + next_start for own in ends for next_start in (start, inner_start)]
    shown = set(map(units, format.separators))
    others = [separator for separator in between if shown and units(separator) not in shown]
    return replace(
        format,
        starts=(*format.starts, inner_start),
        starts_after_text=(*format.starts_after_text, inner_start),
        ends=ends,
        separators=(*format.separators, *others),
    )


def _starts_with_tag(pattern: str) -> bool:
    return any(map(is_tag, units(pattern)[:1]))


def _marked(patterns: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(pattern.lstrip() for pattern in patterns if marker_of(pattern)))


def _with_optional_id(patterns: Iterable[str]) -> tuple[str, ...]:
    both = (form for pattern in patterns for form in (pattern, _OPTIONAL_ID.sub("", pattern)))
    return tuple(dict.fromkeys(both))
