"""From Anthropic's turns and blocks to our messages."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from tokenmill.contracts.errors import BadRequestError
from tokenmill.frontend.attachments import (
    UNREAD_FILE,
    UNREAD_FILE_NAME,
    record_text,
    unreadable_file,
)
from tokenmill.server.anthropic.schema import CountBody
from tokenmill.text.messages import EarlierCall, Image, Message, Role

_Block = Mapping[str, Any]

# A coding agent starts its system prompt with this line, and changes it with each request.
_METADATA_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_WITHOUT_TEXT = ("redacted_thinking", "fallback", "mcp_tool_listing", "compaction")


def to_messages(body: CountBody) -> list[Message]:
    system = _system_text(_blocks(body.get("system")))
    messages = [Message("system", [system])] if system else []
    for role, blocks in _joined(body["messages"]):
        for block in blocks:
            _check_place(block["type"], role)
        messages += _messages(role, blocks)
    return messages


def left_out(body: CountBody) -> list[str]:
    """The names, for x-tokenmill-ignored, of content that the model does not get."""
    blocks = (block for turn in body["messages"] for block in _blocks(turn["content"]))
    results = (block for block in blocks if block["type"] == "tool_result")
    has_unread = any(None in _parts(result.get("content")) for result in results)
    return [UNREAD_FILE_NAME] if has_unread else []


def _blocks(content: Iterable[_Block] | str | None) -> list[_Block]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())


def _system_text(blocks: Iterable[_Block]) -> str:
    texts = (_METADATA_LINE.sub("", block["text"]) for block in blocks)
    return "\n".join(filter(None, texts))


def _joined(turns: Iterable[Mapping[str, Any]]) -> list[tuple[Role, list[_Block]]]:
    """Merge consecutive turns of one role. A compaction block replaces all that precedes it."""
    joined: list[tuple[Role, list[_Block]]] = []
    for turn in turns:
        if not joined or joined[-1][0] != turn["role"]:
            joined.append((turn["role"], []))
        for block in _blocks(turn["content"]):
            if block["type"] == "compaction" and block.get("content"):
                joined = [(turn["role"], _blocks(block["content"]))]
            elif block["type"] not in _WITHOUT_TEXT:
                joined[-1][1].append(block)
    return joined


def _check_place(kind: str, role: str) -> None:
    is_assistants = kind in (*_CALLS, "thinking") or kind.endswith("_tool_result")
    if kind != "text" and role != ("assistant" if is_assistants else "user"):
        raise BadRequestError.at("messages", f": a {role} turn cannot hold a {kind} block.")


def _is_result(block: _Block) -> bool:
    return bool(block["type"].endswith("tool_result"))


def _messages(role: Role, blocks: list[_Block]) -> list[Message]:
    """Each result is a message of its own. Those of hosted tools split the assistant's turn."""
    if role == "system":
        return [Message(role, [_system_text(blocks)])]
    if role == "user":
        blocks = sorted(blocks, key=lambda block: not _is_result(block))
    messages: list[Message] = []
    for are_results, group in groupby(blocks, _is_result):
        run = list(group)
        messages += map(_result, run) if are_results else [_message(role, run)]
    return messages or [Message(role)]


def _message(role: Role, blocks: Iterable[_Block]) -> Message:
    calls, thoughts = [], []
    content: list[str | Image] = []
    for block in blocks:
        if block["type"] in _CALLS:
            calls.append(EarlierCall(block["id"], block["name"], block["input"]))
        elif block["type"] == "thinking":
            thoughts.append(block["thinking"])
        else:
            for part in _parts([block]):
                if part is None:
                    raise unreadable_file(("messages",))
                content.append(part)
    return Message(role, content, "\n".join(thoughts) or None, calls)


def _result(block: _Block) -> Message:
    given = block.get("content")
    parts = _parts(given) if block["type"] == "tool_result" else [record_text(given or "")]
    content = [UNREAD_FILE if part is None else part for part in parts]
    if block.get("is_error"):
        opening = content.pop(0) if content and isinstance(content[0], str) else ""
        content.insert(0, f"Error: {opening}")
    return Message("tool", content, call_id=block["tool_use_id"])


def _parts(content: Iterable[_Block] | str | None) -> list[str | Image | None]:
    """None stands for a file that cannot be read."""
    parts: list[str | Image | None] = []
    for block in _blocks(content):
        match block["type"]:
            case "image":
                parts.append(_image(block["source"]))
            case "document":
                parts += filter(None, (block.get("title"), block.get("context")))
                source = block["source"]
                is_text = source["type"] in ("text", "content")
                parts += _parts(source.get("data") or source.get("content")) if is_text else [None]
            case "search_result":
                parts += [block["title"], block["source"], *_parts(block["content"])]
            case "tool_reference":
                parts.append(block["tool_name"])
            case "browser_state":
                parts.append(record_text(block))
            case _:
                parts.append(block["text"])
    return parts


def _image(source: _Block) -> Image | None:
    if source["type"] == "base64":
        return Image(f"data:{source['media_type']};base64,{source['data']}")
    return Image(source["url"]) if source["type"] == "url" else None
