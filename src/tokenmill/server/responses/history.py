"""From the items of a conversation to its messages."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tokenmill.frontend.attachments import (
    UNREAD_FILE,
    UNREAD_FILE_NAME,
    file_text,
    record_text,
    unreadable_file,
)
from tokenmill.frontend.custom_tools import custom_call
from tokenmill.server.bodies import Json
from tokenmill.server.responses.schema import BUILT_IN_CALLS, BUILT_IN_OUTPUTS, NOTICES, kind_of
from tokenmill.text.alternation import without_empty_last_answer
from tokenmill.text.messages import EarlierCall, Image, Message

_BOOKKEEPING = ("type", "id", "call_id", "status", "name", "caller", "execution")
_OUTCOMES = ("output", "outputs", "results", "result", "error")


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def to_messages(items: Iterable[Json]) -> list[Message]:
    """Reasoning, text and calls are separate items, but together one assistant's message."""
    messages: list[Message] = []
    for item in items:
        for message in _messages(item):
            if messages and _belongs_to(message, last := messages[-1]):
                last.content.extend(message.content)
                last.calls.extend(message.calls)
            else:
                messages.append(message)
    return without_empty_last_answer(messages)


def left_out(items: Iterable[Json]) -> list[str]:
    """The names, for x-tokenmill-ignored, of content that the model does not get."""
    names = []
    for item in items:
        if kind_of(item) in NOTICES:
            names.append(f"input.{item['type']}")
        elif kind_of(item) == "function_call_output" and not isinstance(item["output"], str):
            names += [UNREAD_FILE_NAME for part in item["output"] if _part(part) is None]
    return list(dict.fromkeys(names))


def _belongs_to(message: Message, last: Message) -> bool:
    """Text after calls joins them, since templates want a result straight after its call."""
    if not message.role == last.role == "assistant" or message.reasoning:
        return False
    return bool(message.calls or last.calls or not last.content)


def _messages(item: Json) -> list[Message]:
    kind = item.get("type", "message")
    match kind:
        case "message":
            return [Message(item["role"], _content(item["content"], is_result=False))]
        case "reasoning":
            parts = item.get("content") or item.get("summary") or ()
            thoughts = "\n".join(part["text"] for part in parts)
            return [Message("assistant", reasoning=thoughts)] if thoughts else []
        case "function_call" | "custom_tool_call":
            return [Message("assistant", calls=[_call(item)])]
        case "function_call_output" | "custom_tool_call_output":
            content = _content(item["output"], is_result=True)
            return [Message("tool", content, call_id=item.get("call_id"))]
        case "current_time_reminder":
            return [Message("developer", [f"The current time is {item['current_time']}."])]
        case _ if kind in BUILT_IN_CALLS:
            return _built_in_call(item)
        case _ if kind in BUILT_IN_OUTPUTS:
            return [_built_in_result(item)]
    return []


def _call(item: Json) -> EarlierCall:
    name = function_name(item["name"], item.get("namespace"))
    if item["type"] == "custom_tool_call":
        return custom_call(item["call_id"], name, item["input"])
    return EarlierCall(item["call_id"], name, item["arguments"])


def _built_in_call(item: Json) -> list[Message]:
    """A call with a `call_id` has its result in a later item, and any other within itself."""
    arguments = item.get("arguments")
    if not isinstance(arguments, str | dict):
        fields = {name: value for name, value in item.items() if name not in _BOOKKEEPING}
        arguments = record_text(fields | dict.fromkeys(_OUTCOMES))
    name = item.get("name") or item["type"].removesuffix("_call")
    call = Message("assistant", calls=[EarlierCall(_call_id(item), name, arguments)])
    has_later_result = item.get("call_id") or item["type"] == "tool_search_call"
    return [call] if has_later_result else [call, _built_in_result(item)]


def _built_in_result(item: Json) -> Message:
    result = Message("tool", call_id=_call_id(item))
    outcome = next(filter(None, map(item.get, _OUTCOMES)), None)
    match item["type"], outcome:
        case "computer_call_output", {"image_url": str(url)}:
            return replace(result, content=[Image(url)])
        case "image_generation_call", str(data):
            return replace(result, content=[Image(f"data:image/png;base64,{data}")])
        case "tool_search_output", _:
            outcome = [tool.get("name", tool["type"]) for tool in item["tools"]]
    return replace(result, content=[record_text(outcome or item.get("status") or "completed")])


def _call_id(item: Json) -> str:
    is_search = item["type"].startswith("tool_search")  # Its two items have different ids.
    return str(item.get("call_id") or ("tool_search" if is_search else item.get("id")))


def _content(given: Any, is_result: bool) -> list[str | Image]:
    parts = [given] if isinstance(given, str) else list(map(_part, given))
    if None in parts and not is_result:
        raise unreadable_file(("input",))
    return [UNREAD_FILE if part is None else part for part in parts]


def _part(part: Json) -> str | Image | None:
    """None for a file that cannot be read."""
    match part["type"]:
        case "input_image" if url := part.get("image_url"):
            return Image(url, is_coarse=part.get("detail") == "low")
        case "input_image" | "input_file" | "input_audio":
            return file_text(part.get("filename"), part.get("file_data"))
        case "refusal":
            return str(part["refusal"])
    return str(part["text"])
