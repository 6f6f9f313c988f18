"""Brings chat messages into the plain form that templates expect, losing no text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.contracts.nesting import is_nested_deeper

Message = dict[str, Any]

PARAGRAPH = "\n\n"
_DEEPEST_ARGUMENTS = 100
_REASONING_FIELDS = ("reasoning_content", "reasoning")


def normalize(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Content becomes one string, the developer role becomes system, and null fields go."""
    normalized = []
    called: dict[object, str] = {}
    for message in messages:
        turn = {key: value for key, value in message.items() if value is not None}
        content = turn.get("content", "")
        if not isinstance(content, str):
            content = "\n".join(part[part["type"]] for part in content)
        turn["content"] = "\n".join(filter(None, [content, turn.pop("refusal", None)]))
        if turn["role"] == "developer":
            turn["role"] = "system"
        if reasoning := next(filter(None, map(turn.get, _REASONING_FIELDS)), None):
            turn |= dict.fromkeys(_REASONING_FIELDS, reasoning)
        if calls := turn.pop("tool_calls", None):
            turn["tool_calls"] = [_normalize_call(call) for call in calls]
            called |= {call.get("id"): call["function"]["name"] for call in calls}
        if turn["role"] == "tool" and turn.get("tool_call_id") in called:
            turn.setdefault("name", called[turn.get("tool_call_id")])
        normalized.append(turn)
    return normalized


def _normalize_call(call: Mapping[str, Any]) -> Message:
    """Templates take arguments as an object. Broken ones must not end the conversation."""
    arguments = given = call["function"].get("arguments") or {}
    if isinstance(given, str):
        try:
            arguments = json.loads(given)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict) or is_nested_deeper(arguments, _DEEPEST_ARGUMENTS):
        arguments = {"invalid_json": given}
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}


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
            folded[-1]["content"] += PARAGRAPH + message["content"]
        else:
            folded.append({**message, "role": role})
        joins_previous = moved
    return folded
