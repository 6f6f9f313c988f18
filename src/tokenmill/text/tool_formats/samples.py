"""Renders an assistant's sample turns with a chat template, for their comparison."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, cast, get_args

from tokenmill.text.marker_patterns import ID, KEY, NAME
from tokenmill.text.messages import Turn
from tokenmill.text.tool_formats.tool_turns import Style, in_style

Render = Callable[[list[Turn], Sequence[Mapping[str, Any]], Mapping[str, Any]], str]
"""Takes turns, tools and variables. It returns nothing where the template refuses them."""

USER, TEXT, THOUGHT, DESCRIPTION = "zqUser", "zqText", "zqThought", "zqDescription"
FUNCTION, KEYS = "zqFunction", ("zqKeyA", "zqKeyB")
_PROPERTIES = {key: {"type": "string", "description": "Any text."} for key in KEYS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {
        "type": "function",
        "function": {"name": FUNCTION, "description": DESCRIPTION, "parameters": _PARAMETERS},
    }
]
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
_SHORT_ID = "zqCall00{}"
_HOLES = {NAME: FUNCTION, KEY: "|".join(KEYS), ID: _SHORT_ID.format(r"\d") + r"|\b\d\b"}


class Samples:
    """Each sample is what follows the user's text, with holes for names, keys and ids."""

    def __init__(self, render: Render, end_tokens: Collection[str]) -> None:
        self._render = render
        self._end_tokens = end_tokens

    @cached_property
    def whole_prompt(self) -> str:
        return self._whole([], TOOLS, add_generation_prompt=True)

    @property
    def whole_prompt_to_think(self) -> str:
        return self._whole([], (), add_generation_prompt=True)

    def prompt(self, thinks: bool) -> str:
        switches = {"enable_thinking": thinks, "thinking": thinks}
        return _after_user(self._whole([], self._tools, add_generation_prompt=True, **switches))

    def turn(self, *calls: Mapping[str, Any], text: str = "", thinks: bool = False) -> str:
        """A turn with a call for each set of arguments."""
        turn = self._turn(calls, text, self.style)
        if thinks:
            turn |= dict.fromkeys(_THOUGHT_FIELDS, THOUGHT)
        return _after_user(self._whole([turn], self._tools))

    @cached_property
    def style(self) -> Style:
        """The first in which the template shows the name of a call."""
        for style in get_args(Style):
            turn = self._turn([{KEYS[0]: 70}], "", style)
            if NAME in _after_user(self._whole([turn], self._tools)):
                return cast(Style, style)
        return "plain"

    def endings(self, ending: str) -> list[str]:
        """What the model may write of a turn's ending, before the token that stops it."""
        answer_ending = self._answer_ending
        if stop := self._first_end(answer_ending):
            # Command R+ omits the token after calls, but not what follows it.
            forms = [ending.removesuffix(answer_ending[stop.end() :])]
        else:
            forms = [ending, ending.removesuffix(answer_ending)]
        stops = [self._first_end(form) for form in forms]
        return [f[: stop and stop.start()].rstrip() for f, stop in zip(forms, stops, strict=True)]

    def has_end_token(self, text: str) -> bool:
        return self._first_end(text) is not None

    @cached_property
    def _answer_ending(self) -> str:
        return self.turn(text=TEXT).partition(TEXT)[2]

    def _first_end(self, text: str) -> re.Match[str] | None:
        return re.search("|".join(map(re.escape, self._end_tokens)) or "(?!)", text)

    @cached_property
    def _tools(self) -> Sequence[Mapping[str, Any]]:
        return TOOLS if self.whole_prompt else ()

    def _whole(self, turns: list[Turn], tools: Sequence[Mapping[str, Any]], **given: bool) -> str:
        variables = {"add_generation_prompt": False, "enable_thinking": True, "thinking": True}
        return self._render([{"role": "user", "content": USER}, *turns], tools, variables | given)

    @staticmethod
    def _turn(calls: Sequence[Mapping[str, Any]], text: str, style: Style) -> Turn:
        turn: Turn = {"role": "assistant", "content": text}
        for number, arguments in enumerate(calls):
            function = {"name": FUNCTION, "arguments": arguments}
            call = {"id": _SHORT_ID.format(number), "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(call)
        return in_style([turn], style)[0]


def _after_user(rendered: str) -> str:
    text = rendered.rpartition(USER)[2]
    for hole, spelling in _HOLES.items():
        text = re.sub(spelling, hole, text)
    return text
