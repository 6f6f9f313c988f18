"""Reshapes earlier calls and their results for templates that cannot take them as they are."""

import hashlib
from collections.abc import Sequence

from tokenmill.text.messages import Message


def with_short_ids(messages: Sequence[Message]) -> list[Message]:
    def short(call_id: object) -> str:
        return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    turns = [dict(message) for message in messages]
    for turn in turns:
        if turn["role"] == "tool":
            turn["tool_call_id"] = short(turn.get("tool_call_id"))
        if "tool_calls" in turn:
            turn["tool_calls"] = [c | {"id": short(c.get("id"))} for c in turn["tool_calls"]]
    return turns


def with_text_apart_from_calls(messages: Sequence[Message]) -> list[Message]:
    turns = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            turns.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        turns.append(message)
    return turns


def with_one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each call then comes straight before its result."""
    turns: list[Message] = []
    waiting: dict[object, list[Message]] = {}

    def release(*ids: object) -> None:
        for call_id in ids:
            for call in waiting.pop(call_id, ()):
                turns.append({"role": "assistant", "content": "", "tool_calls": [call]})

    for message in messages:
        if message["role"] == "tool":
            release(message.get("tool_call_id"))
        else:
            release(*waiting)
        if "tool_calls" in message:
            first, *others = message["tool_calls"]
            for call in others:
                waiting.setdefault(call.get("id"), []).append(call)
            message = message | {"tool_calls": [first]}
        turns.append(message)
    release(*waiting)
    return turns
