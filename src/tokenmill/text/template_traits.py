"""Learns what a chat template can show by rendering small conversations.

Templates refuse some turns with an error, and drop others without one.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from tokenmill.contracts.errors import BadRequestError
from tokenmill.text.messages import Message
from tokenmill.text.tool_formats.base import ToolFormat
from tokenmill.text.tool_formats.registry import FORMATS

Render = Callable[[list[Message], Sequence[Mapping[str, Any]]], str]

_SIGN = "tokenmill-sign"
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "Any text."}},
    "required": ["key"],
}
_DESCRIPTION = "tokenmill-description"
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "probe", "description": _DESCRIPTION, "parameters": _PARAMETERS},
    }
]


def _turn(role: str, content: str = "text") -> Message:
    return {"role": role, "content": content}


def _exchange(*values: str, text: str = "") -> list[Message]:
    """An assistant's turn with a call for each value, and the results."""
    calls, results = [], []
    for number, value in enumerate(values):
        function = {"name": "probe", "arguments": {"key": value}}
        calls.append({"id": f"call0000{number}", "type": "function", "function": function})
        results.append(_turn("tool") | {"name": "probe", "tool_call_id": calls[-1]["id"]})
    return [_turn("assistant", text) | {"tool_calls": calls}, *results]


class TemplateTraits:
    def __init__(self, render: Render) -> None:
        self._render = render

    @cached_property
    def takes_first_system(self) -> bool:
        return _SIGN in self._try([_turn("system", _SIGN), _turn("user")])

    @cached_property
    def takes_late_system(self) -> bool:
        turns = [_turn("system"), _turn("user"), _turn("assistant")]
        return _SIGN in self._try([*turns, _turn("system", _SIGN), _turn("user")])

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """None unless the template both lists tools and writes calls in a known format."""
        text = self._try([_turn("user"), *_exchange("value")], _TOOLS)
        if _DESCRIPTION not in text:
            return None
        return next((f for f in FORMATS.values() if re.search(f.signature, text)), None)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return _SIGN in self._try([_turn("user"), *_exchange("value", _SIGN)], _TOOLS)

    @cached_property
    def needs_text_apart_from_calls(self) -> bool:
        def shows(turns: list[Message]) -> bool:
            later = [_turn("assistant"), _turn("user")]
            return _SIGN in self._try([_turn("user"), *turns, *later], _TOOLS)

        apart = [_turn("assistant", _SIGN), *_exchange("value")]
        return not shows(_exchange("value", text=_SIGN)) and shows(apart)

    def _try(self, messages: list[Message], tools: Sequence[Mapping[str, Any]] = ()) -> str:
        try:
            return self._render(messages, tools)
        except BadRequestError:
            return ""
