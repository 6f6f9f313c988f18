"""Learns what a chat template can show by rendering small conversations.

Templates refuse some turns with an error, and drop others without one.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.reply_form import ReasoningFormat
from tokenmill.text.messages import IMAGE_MARK, Turn, has_image, in_parts
from tokenmill.text.tool_formats import tool_turns
from tokenmill.text.tool_formats.derivation import Derivation
from tokenmill.text.tool_formats.samples import FUNCTION, KEYS, TOOLS, USER, Render, Samples

_SIGN, _VALUE = "tokenmill-sign", "tokenmill-value"


def _turn(role: str, content: str = "text") -> Turn:
    return {"role": role, "content": content}


def _exchange(*values: str, text: str = "") -> list[Turn]:
    """An assistant's turn with a call for each value, and the results."""
    calls, results = [], []
    for number, value in enumerate(values):
        function = {"name": FUNCTION, "arguments": {KEYS[0]: value}}
        calls.append({"id": f"call0000{number}", "type": "function", "function": function})
        results.append(_turn("tool") | {"name": FUNCTION, "tool_call_id": calls[-1]["id"]})
    return [_turn("assistant", text) | {"tool_calls": calls}, *results]


class TemplateTraits:
    def __init__(
        self,
        render: Render,
        end_tokens: Collection[str],
        named_reasoning: Callable[[], ReasoningFormat | None],
    ) -> None:
        self._render_turns = render
        self._samples = Samples(self._try_as_given, end_tokens)
        self.formats = Derivation(self._samples, named_reasoning)

    def with_parts(self, turns: list[Turn]) -> list[Turn]:
        """A content stays a text, unless it has a picture or the template takes only parts."""
        return [in_parts(turn) if has_image(turn) or self._needs_parts else turn for turn in turns]

    def writes_for_image(self, placeholder: str) -> bool:
        """A GGUF file may have the template of the text model that it extends, as LLaVA's do."""
        return placeholder in self._with_an_image

    def shows_images_in_results(self, placeholder: str) -> bool:
        return self.formats.calls is not None and placeholder in self._with_an_image_in_a_result

    @cached_property
    def _with_an_image_in_a_result(self) -> str:
        call, result = _exchange(_VALUE)
        turns = [_turn("user"), call, result | {"content": _SIGN + IMAGE_MARK}]
        return text if _SIGN in (text := self._try(turns, TOOLS)) else ""

    @cached_property
    def _with_an_image(self) -> str:
        parts = [{"type": "image"}, {"type": "text", "text": "text"}]
        try:
            return self._render_turns([{"role": "user", "content": parts}], (), {})
        except BadRequestError:
            return ""

    @cached_property
    def _needs_parts(self) -> bool:
        def shows(turn: Turn) -> bool:
            try:
                return _SIGN in self._render_turns([turn], (), {})
            except BadRequestError:
                return False

        turn = _turn("user", _SIGN)
        return not shows(turn) and shows(in_parts(turn))

    def _render(
        self, turns: list[Turn], tools: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        return self._render_turns(self.with_parts(turns), tools, variables)

    def in_style(self, turns: list[Turn]) -> list[Turn]:
        if any(turn.get("reasoning_content") for turn in turns) and self._needs_thinking_field:
            turns = list(map(tool_turns.with_thinking_field, turns))
        if any(turn["role"] == "assistant" for turn in turns):
            return tool_turns.in_style(turns, self._samples.style)
        return turns

    @cached_property
    def _needs_thinking_field(self) -> bool:
        def shows(*fields: str) -> bool:
            call, result = _exchange(_VALUE)
            turns = [_turn("user"), call | dict.fromkeys(fields, _SIGN), result]
            styled = tool_turns.in_style(turns, self._samples.style)
            return _SIGN in self._try_as_given(styled, TOOLS, {})

        return not shows("reasoning_content", "reasoning") and shows("thinking")

    @cached_property
    def takes_thoughts_only_in_content(self) -> bool:
        """Whether the template has no field for thoughts, and leaves their delimiters alone."""
        if (format := self.formats.reasoning) is None or self.formats.calls is None:
            return False
        call, result = _exchange(_VALUE)
        thoughts = dict.fromkeys(("reasoning_content", "reasoning"), _SIGN)
        turns = [_turn("user", USER), call | thoughts, result]
        plain, inline = (
            self._try(own, TOOLS).rpartition(USER)[2]
            for own in (turns, tool_turns.with_thoughts_in_content(turns, format))
        )
        is_kept = _SIGN in inline and inline.count(format.close) == 1
        return is_kept and _SIGN not in plain and format.close not in plain

    @cached_property
    def takes_first_system(self) -> bool:
        return _SIGN in self._try([_turn("system", _SIGN), _turn("user")])

    @cached_property
    def shows_system_only_in_last_turn(self) -> bool:
        """Mistral Nemo's template drops the system text unless the user has the last turn."""
        text = self._try([_turn("system", _SIGN), _turn("user"), _turn("assistant")])
        return bool(text) and _SIGN not in text

    @cached_property
    def takes_late_system(self) -> bool:
        turns = [_turn("system"), _turn("user"), _turn("assistant")]
        return _SIGN in self._try([*turns, _turn("system", _SIGN), _turn("user")])

    @cached_property
    def needs_short_ids(self) -> bool:
        """Mistral's templates take only nine letters and digits, and its models know no others."""
        turns = [_turn("user"), *_exchange(_VALUE)]
        turns[1]["tool_calls"][0]["id"] = turns[2]["tool_call_id"] = _SIGN
        text = self._try(turns, TOOLS)
        return not text or _SIGN in text

    @cached_property
    def shows_results(self) -> bool:
        call, result = _exchange(_VALUE)
        return _SIGN in self._try([_turn("user"), call, result | {"content": _SIGN}], TOOLS)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return _SIGN in self._try([_turn("user"), *_exchange(_VALUE, _SIGN)], TOOLS)

    @cached_property
    def shows_text_beside_calls(self) -> bool:
        return self._shows_text(_exchange(_VALUE, text=_SIGN))

    @cached_property
    def shows_text_apart_from_calls(self) -> bool:
        return self._shows_text([_turn("assistant", _SIGN), *_exchange(_VALUE)])

    def _shows_text(self, turns: list[Turn]) -> bool:
        later = [_turn("assistant"), _turn("user")]
        text = self._try([_turn("user"), *turns, *later], TOOLS)
        return _SIGN in text and _VALUE in text

    def _try(self, messages: list[Turn], tools: Sequence[Mapping[str, Any]] = ()) -> str:
        return self._try_as_given(self.in_style(messages), tools, {})

    def _try_as_given(
        self, messages: list[Turn], tools: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        try:
            return self._render(messages, tools, variables)
        except BadRequestError:
            return ""
