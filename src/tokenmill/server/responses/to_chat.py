"""From a request for a response to the arguments of a chat completion."""

import json
from collections.abc import Iterable
from typing import Any

from tokenmill.api.options import CommonOptions
from tokenmill.server.bodies import Json
from tokenmill.server.responses.options import ResponseRequest
from tokenmill.server.responses.tools import CUSTOM_INPUT, Toolbox, chat_tool_choice, function_name

LOGPROBS = "message.output_text.logprobs"
_SAME_NAME = {*CommonOptions.__annotations__, "chat_template_kwargs", "parallel_tool_calls"}
_OWN_NAMES = {
    r"messages(\[\d+\]\S*)?": "input",
    r"max_tokens": "max_output_tokens",
    r"response_format(\.json_schema)?": "text.format",
}


def chat_arguments(options: ResponseRequest, items: Iterable[Json], toolbox: Toolbox) -> Json:
    arguments = {name: value for name, value in options.items() if name in _SAME_NAME}
    system = options.get("instructions")
    opening = [{"role": "system", "content": system}] if system else []
    wants_logprobs = LOGPROBS in (options.get("include") or ()) or options.get("top_logprobs")
    return arguments | {
        "messages": opening + _messages(items),
        "max_tokens": options.get("max_output_tokens"),
        "tools": toolbox.functions,
        "tool_choice": chat_tool_choice(options),
        "response_format": _response_format((options.get("text") or {}).get("format")),
        "reasoning_effort": (options.get("reasoning") or {}).get("effort"),
        "logprobs": bool(wants_logprobs),
        "top_logprobs": options.get("top_logprobs"),
    }


def own_names(toolbox: Toolbox) -> dict[str, str]:
    """Patterns of a chat's fields, and what the client calls them."""
    tools = {rf"tools\[{index}\](\.function)?": path for index, path in enumerate(toolbox.paths)}
    return tools | _OWN_NAMES


def _response_format(format: Json | None) -> Json | None:
    if format is None or format.get("type") != "json_schema":
        return format
    named = {name: value for name, value in format.items() if name != "type"}
    return {"type": "json_schema", "json_schema": named}


def _messages(items: Iterable[Json]) -> list[Json]:
    """Reasoning, text and calls are separate items, but one turn of a chat."""
    messages: list[Json] = []

    def assistant_without(*fields: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(field in last for field in fields):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item.get("type", "message"):
            case "message" if item["role"] == "assistant":
                assistant_without("content", "tool_calls")["content"] = _parts(item["content"])
            case "message":
                messages.append({"role": item["role"], "content": _parts(item["content"])})
            case "reasoning":
                if thoughts := _text(item.get("content") or item.get("summary") or ""):
                    turn = assistant_without("reasoning_content", "content", "tool_calls")
                    turn["reasoning_content"] = thoughts
            case "function_call" | "custom_tool_call":
                assistant_without().setdefault("tool_calls", []).append(_call(item))
            case _:
                result = _text(item["output"])
                messages.append(
                    {"role": "tool", "tool_call_id": item["call_id"], "content": result}
                )
    return messages


def _call(item: Json) -> Json:
    is_custom = item["type"] == "custom_tool_call"
    arguments = json.dumps({CUSTOM_INPUT: item["input"]}) if is_custom else item["arguments"]
    name = function_name(item["name"], item.get("namespace"))
    return {"id": item["call_id"], "function": {"name": name, "arguments": arguments}}


def _parts(content: Any) -> list[Json] | str:
    def in_chat_form(part: Json) -> Json:
        if part["type"] != "input_image":
            return {"type": "text", "text": part["text"]}
        return {
            "type": "image_url",
            "image_url": {"url": part["image_url"], "detail": part.get("detail")},
        }

    return content if isinstance(content, str) else list(map(in_chat_form, content))


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
