"""From OpenAI's messages to ours."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.api.openai.schema import MessageParam, Part
from tokenmill.contracts.errors import FieldPath
from tokenmill.frontend.attachments import file_text, unreadable_file
from tokenmill.frontend.custom_tools import custom_call
from tokenmill.text.messages import EarlierCall, Image, Message


def to_messages(messages: Sequence[MessageParam]) -> list[Message]:
    return [_message(message, ("messages", index)) for index, message in enumerate(messages)]


def _message(message: MessageParam, path: FieldPath) -> Message:
    given = message.get("content") or []
    parts: Sequence[Part | str] = [given] if isinstance(given, str) else given
    content: list[str | Image] = []
    thinking = []
    for index, part in enumerate(parts):
        if isinstance(part, str):
            content.append(part)
        elif part["type"] == "thinking":
            thinking.append(part["thinking"])
        else:
            content.append(_part(part, (*path, "content", index)))
    if refusal := message.get("refusal"):
        content.append(refusal)
    thoughts = "\n".join(thinking)
    reasoning = message.get("reasoning_content") or message.get("reasoning") or thoughts or None
    calls = list(map(_call, message.get("tool_calls") or ()))
    # The API's first form of calls has no ids, so a result finds its call by name.
    if function := message.get("function_call"):
        calls.append(_call({"id": f"call_{function['name']}", "function": function}))
    extras = {
        name: value
        for name, value in message.items()
        if name not in MessageParam.__annotations__ and value is not None
    }
    role = message["role"]
    if role == "function":
        return Message("tool", content, call_id=f"call_{extras.get('name')}", extras=extras)
    return Message(role, content, reasoning, calls, message.get("tool_call_id"), extras)


def _call(call: Mapping[str, Any]) -> EarlierCall:
    if custom := call.get("custom"):
        return custom_call(call.get("id"), custom["name"], custom["input"])
    return EarlierCall(call.get("id"), call["function"]["name"], call["function"].get("arguments"))


def _part(part: Mapping[str, Any], path: FieldPath) -> str | Image:
    match part["type"]:
        case "image_url":
            image = part["image_url"]
            if isinstance(image, str):
                return Image(image)
            return Image(image["url"], is_coarse=image.get("detail") == "low")
        case "file":
            text = file_text(part["file"].get("filename"), part["file"].get("file_data"))
            if text is None:
                raise unreadable_file(path)
            return text
        case "refusal":
            return str(part["refusal"])
    return str(part["text"])
