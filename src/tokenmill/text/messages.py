"""The messages and tools of a chat, and the plain form in which chat templates take them."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal

from tokenmill.contracts.errors import BadRequestError, FieldPath
from tokenmill.text.nesting import is_nested_deeper

Role = Literal["system", "developer", "user", "assistant", "tool"]
Turn = dict[str, Any]
"""A message as Hugging Face's chat templates take it. Its content is one string."""

PARAGRAPH = "\n\n"
_DEEPEST_ARGUMENTS = 100
# docs/http-api.md quotes this wording.
_UNSEEN_IMAGE = "[An image is left out, since this model cannot see images.]"
# Stands in a turn's text where an image does. No message can guess it.
IMAGE_MARK = f"<{secrets.token_hex(16)}>"


@dataclass(frozen=True)
class Image:
    url: str
    is_coarse: bool = False
    """Whether one small tile is enough, for a model that would cut the image into several."""


@dataclass(frozen=True)
class EarlierCall:
    """A call of a tool, in the history of a conversation."""

    id: str | None
    name: str
    arguments: str | dict[str, Any] | None
    """A JSON object, or its text."""


@dataclass(frozen=True)
class Message:
    role: Role
    content: list[str | Image] = field(default_factory=list)
    reasoning: str | None = None
    calls: list[EarlierCall] = field(default_factory=list)
    call_id: str | None = None
    """In a tool's result, the call that it answers."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Further keys for the template, such as `name`."""


@dataclass(frozen=True)
class InputGrammar:
    """The language of a custom tool's one string."""

    syntax: str
    """OpenAI defines `lark` and `regex`."""
    definition: str


@dataclass(frozen=True)
class ToolDefinition:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    """If true, a schema that cannot be enforced in full is refused. Templates show it if set."""
    input_grammar: InputGrammar | None = None

    def for_template(self) -> dict[str, Any]:
        fields = vars(self) | {"input_grammar": None}
        function = {key: value for key, value in fields.items() if value is not None}
        return {"type": "function", "function": function}


PlacedImage = tuple[FieldPath, Image]


def images_of(messages: Sequence[Message]) -> list[PlacedImage]:
    return [
        (("messages", number, "content", index), part)
        for number, message in enumerate(messages)
        for index, part in enumerate(message.content)
        if isinstance(part, Image)
    ]


def refuse_images(images: Sequence[PlacedImage], cause: str | None = None) -> None:
    for path, _ in images:
        since = f", since {cause}" if cause else ""
        raise BadRequestError.at(path, f": this model takes no images{since}.")


def has_result_images(messages: Sequence[Message]) -> bool:
    return bool(images_of([message for message in messages if message.role == "tool"]))


def without_result_images(messages: Sequence[Message]) -> list[Message]:
    """Replace images in tools' results by a note, since an error would recur in every turn."""

    def described(message: Message) -> Message:
        parts = [_UNSEEN_IMAGE if isinstance(part, Image) else part for part in message.content]
        return replace(message, content=list(parts))

    return [described(message) if message.role == "tool" else message for message in messages]


def with_result_images_from_user(turns: Sequence[Turn]) -> list[Turn]:
    """Move the images in tools' results to a user's turn, for templates that take no others."""
    moved: list[Turn] = []
    marks = ""
    for turn in turns:
        if turn["role"] == "tool":
            marks += IMAGE_MARK * turn["content"].count(IMAGE_MARK)
            texts = filter(None, (turn["content"] or "").split(IMAGE_MARK))
            moved.append(turn | {"content": "\n".join(texts)})
            continue
        if turn["role"] == "user":
            turn = turn | {"content": marks + turn["content"]}
        elif marks:
            moved.append({"role": "user", "content": marks})
        moved.append(turn)
        marks = ""
    return [*moved, {"role": "user", "content": marks}] if marks else moved


def has_text(messages: Sequence[Message]) -> bool:
    return any(text.strip() for text in _texts(messages))


def text_length(messages: Sequence[Message]) -> int:
    """Includes reasoning and calls, since references to stored items can multiply those."""
    calls = [call.arguments for message in messages for call in message.calls]
    others = [*(message.reasoning for message in messages), *calls]
    return sum(map(len, _texts(messages))) + sum(len(one) for one in others if isinstance(one, str))


def _texts(messages: Sequence[Message]) -> list[str]:
    return [part for message in messages for part in message.content if isinstance(part, str)]


def _joined(parts: Sequence[str | Image]) -> str:
    pieces = []
    for is_image, group in groupby(parts, lambda part: isinstance(part, Image)):
        run = list(group)
        pieces.append(IMAGE_MARK * len(run) if is_image else "\n".join(map(str, run)))
    return "".join(pieces)


def has_image(turn: Turn) -> bool:
    return IMAGE_MARK in (turn["content"] or "")


def in_parts(turn: Turn) -> Turn:
    """The turn with its content as a list of parts, as vision models' templates take it."""
    parts: list[Turn] = []
    for text in (turn["content"] or "").split(IMAGE_MARK):
        if text:
            parts.append({"type": "text", "text": text})
        parts.append({"type": "image"})
    return turn | {"content": parts[:-1] or [{"type": "text", "text": ""}]}


def with_markers(turn: Turn, marker: str) -> Turn:
    """The turn with this text for each image, for a template that takes no parts."""
    return turn | {"content": turn["content"].replace(IMAGE_MARK, marker)}


def to_turns(messages: Sequence[Message]) -> list[Turn]:
    """The developer role becomes system, and a tool's result gets the name of its call."""
    turns = []
    called: dict[str | None, str] = {}
    for message in messages:
        role = "system" if message.role == "developer" else message.role
        turn: Turn = {"role": role, "content": _joined(message.content), **message.extras}
        if message.reasoning:  # Templates know it by either name.
            turn["reasoning_content"] = turn["reasoning"] = message.reasoning
        if message.call_id is not None:
            turn["tool_call_id"] = message.call_id
        if message.calls:
            turn["tool_calls"] = [_template_call(call) for call in message.calls]
            called |= {call.id: call.name for call in message.calls}
        if role == "tool" and message.call_id in called:
            turn.setdefault("name", called[message.call_id])
        turns.append(turn)
    return turns


def _template_call(call: EarlierCall) -> dict[str, Any]:
    """Templates take arguments as an object. Broken ones must not end the conversation."""
    given = call.arguments or {}
    arguments: object = given
    if isinstance(given, str):
        try:
            arguments = json.loads(given)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict) or is_nested_deeper(arguments, _DEEPEST_ARGUMENTS):
        arguments = {"invalid_json": given}
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def fold_system_messages(messages: Sequence[Turn], keep_first: bool) -> list[Turn]:
    """Move system text into user turns. With `keep_first`, the opening ones stay, as one."""
    folded: list[Turn] = []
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
