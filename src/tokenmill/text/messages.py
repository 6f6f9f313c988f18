"""Brings chat messages into the plain form that templates expect, losing no text."""

from collections.abc import Mapping, Sequence
from typing import Any

Message = dict[str, Any]

_PARAGRAPH = "\n\n"


def normalize(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Content becomes one string, the developer role becomes system, and null fields go."""
    normalized = []
    for message in messages:
        turn = {key: value for key, value in message.items() if value is not None}
        content = turn.get("content", "")
        if not isinstance(content, str):
            content = "\n".join(part["text"] for part in content)
        turn["content"] = content
        if turn["role"] == "developer":
            turn["role"] = "system"
        normalized.append(turn)
    return normalized


def fold_system_messages(messages: Sequence[Message], keep_first: bool) -> list[Message]:
    """Move system text into user turns. With `keep_first`, the opening ones stay, as one."""
    folded: list[Message] = []
    joins_previous = False
    for message in messages:
        role = message["role"]
        is_opening = keep_first and all(turn["role"] == "system" for turn in folded)
        if role == "system" and not is_opening:
            role = "user"
        moved = message["role"] == "system"
        if folded and folded[-1]["role"] == role and (moved or joins_previous):
            folded[-1]["content"] += _PARAGRAPH + message["content"]
        else:
            folded.append({**message, "role": role})
        joins_previous = moved
    return folded
