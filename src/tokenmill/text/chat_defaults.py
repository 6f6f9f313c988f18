"""What a model's own settings add to each of its chats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tokenmill.text.messages import Turn

# Templates know the switch for reasoning by either name.
_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class ChatDefaults:
    system: str | None = None
    examples: Sequence[Turn] = ()
    """Turns between the system prompt and the chat's own."""
    reasoning_effort: str | None = None

    def turns(self, own: list[Turn]) -> list[Turn]:
        """A chat that starts with a system message keeps that one. An empty one asks for none."""
        opening = list(takewhile(lambda turn: turn["role"] == "system", own))
        rest = own[len(opening) :]
        if self.system and not opening:
            opening = [{"role": "system", "content": self.system}]
        return [*opening, *self.examples, *rest]

    def variables(self, own: Mapping[str, Any]) -> Mapping[str, Any]:
        """A chat's own effort wins. So does its switch, unless that agrees with the default."""
        effort = self.reasoning_effort
        if effort is None or own.get("reasoning_effort") is not None:
            return own
        thinks = effort != "none"
        if any(bool(own[name]) != thinks for name in _SWITCHES if name in own):
            return own
        return {"enable_thinking": thinks, **own, "reasoning_effort": effort}
