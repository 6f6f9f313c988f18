"""Brings chat messages into the plain form that templates expect, losing no text."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.nesting import is_nested_deeper

Message = dict[str, Any]

PARAGRAPH = "\n\n"
_DEEPEST_ARGUMENTS = 100
_REASONING_FIELDS = ("reasoning_content", "reasoning")


# Stands in a turn's text where an image does. No message can guess it.
_IMAGE_MARK = f"<{secrets.token_hex(16)}>"


@dataclass(frozen=True)
class ImagePart:
    url: str
    is_coarse: bool
    param: str


def images_of(messages: Sequence[Mapping[str, Any]]) -> list[ImagePart]:
    images = []
    for number, message in enumerate(messages):
        content = message.get("content")
        parts = () if content is None or isinstance(content, str) else content
        for index, part in enumerate(parts):
            if part["type"] == "image_url":
                given = part["image_url"]
                image = {"url": given} if isinstance(given, str) else given
                param = f"messages[{number}].content[{index}].image_url"
                images.append(ImagePart(image["url"], image.get("detail") == "low", param))
    return images


def refuse_images(images: Sequence[ImagePart]) -> None:
    if images:
        raise BadRequestError(f"{images[0].param}: this model takes no images.", images[0].param)


def has_text(messages: Sequence[Mapping[str, Any]]) -> bool:
    return any(turn["content"].replace(_IMAGE_MARK, "").strip() for turn in normalize(messages))


def text_length(messages: Sequence[Mapping[str, Any]]) -> int:
    return sum(len(turn["content"]) for turn in normalize(messages))


def _joined(parts: Sequence[Mapping[str, Any]]) -> str:
    pieces = []
    for is_image, group in groupby(parts, lambda part: part["type"] == "image_url"):
        run = list(group)
        pieces.append(
            _IMAGE_MARK * len(run) if is_image else "\n".join(part[part["type"]] for part in run)
        )
    return "".join(pieces)


def in_parts(turn: Message) -> Message:
    """As the templates of vision models take a turn."""
    parts: list[Message] = []
    for text in turn["content"].split(_IMAGE_MARK):
        if text:
            parts.append({"type": "text", "text": text})
        parts.append({"type": "image"})
    return turn | {"content": parts[:-1] or [{"type": "text", "text": ""}]}


def normalize(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Content becomes one string, the developer role becomes system, and null fields go."""
    normalized = []
    called: dict[object, str] = {}
    for message in messages:
        turn = {key: value for key, value in message.items() if value is not None}
        content = turn.get("content", "")
        if not isinstance(content, str):
            content = _joined(content)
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
    texts: list[list[str]] = []
    is_opening, follows_system = keep_first, False
    for message in messages:
        is_system = message["role"] == "system"
        is_opening &= is_system
        role = "user" if is_system and not is_opening else message["role"]
        if not (folded and folded[-1]["role"] == role and (is_system or follows_system)):
            folded.append({**message, "role": role})
            texts.append([])
        texts[-1].append(message["content"])
        follows_system = is_system
    return [
        turn | {"content": PARAGRAPH.join(own)} for turn, own in zip(folded, texts, strict=True)
    ]
