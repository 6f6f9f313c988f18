"""From a request for a message to the arguments of a chat completion."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tokenmill.api.options import ModelDefaults
from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.bodies import Json

# A coding agent starts its system prompt with this line, and changes it with each request.
_METADATA_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_SAME_NAME = (*ModelDefaults.__annotations__, "max_tokens", "seed", "cache_salt")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Translation:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self.ignored: list[str] = []
        self._tool_places: list[int] = []
        self._tools = list(self._functions())
        if (options.get("thinking") or {}).get("budget_tokens"):
            self.ignored.append("thinking.budget_tokens")

    def prompt_arguments(self) -> Json:
        """Those that shape the prompt."""
        options = self._options
        system = _system_text(options.get("system") or "")
        messages = [{"role": "system", "content": system}] if system else []
        for turn in _joined(options["messages"]):
            messages += _messages(turn)
        last = messages[-1] if messages else {}
        offers_tools = (options.get("tool_choice") or {}).get("type") != "none"
        return {
            "messages": messages,
            "tools": self._tools if offers_tools else [],
            "chat_template_kwargs": self._template_variables(),
            "continue_final_message": last.get("role") == "assistant",
        }

    def chat_arguments(self) -> Json:
        options, policy = self._options, self._options.get("tool_choice") or {"type": "auto"}
        format = (options.get("output_config") or {}).get("format") or options.get("output_format")
        return {
            **{name: options[name] for name in _SAME_NAME if name in options},
            **self.prompt_arguments(),
            "tools": self._tools,
            "tool_choice": _tool_choice(policy),
            "parallel_tool_calls": not policy.get("disable_parallel_tool_use"),
            "stop": options.get("stop_sequences"),
            "response_format": format and {"type": "json_object", "schema": format["schema"]},
        }

    def own_names(self) -> dict[str, str]:
        """Patterns of a chat's fields, and what the client calls them."""
        names = {r"messages\[\d+\]\S*": "messages", "response_format": "output_config.format"}
        for index, place in enumerate(self._tool_places):
            names[rf"tools\[{index}\]\.function\.parameters"] = f"tools[{place}].input_schema"
            names[rf"tools\[{index}\]\.function"] = f"tools[{place}]"
        return names

    def _functions(self) -> Iterator[Json]:
        for place, tool in enumerate(self._options.get("tools") or ()):
            if tool.get("type") not in (None, "custom"):  # Only Anthropic has its definition.
                self.ignored.append(f"tools[{place}]")
                continue
            if "name" not in tool:
                raise BadRequestError(f"tools[{place}].name: Field required.", "tools")
            self._tool_places.append(place)
            function = {
                "name": tool["name"],
                "description": tool.get("description"),
                "parameters": tool.get("input_schema"),
                "strict": bool(tool.get("strict")),
            }
            yield {"type": "function", "function": function}

    def _template_variables(self) -> Json:
        variables: Json = {}
        if thinking := self._options.get("thinking"):
            variables["enable_thinking"] = thinking["type"] != "disabled"
        if effort := (self._options.get("output_config") or {}).get("effort"):
            variables["reasoning_effort"] = effort
        return variables


def _tool_choice(policy: Json) -> Json | str:
    if policy["type"] != "tool":
        return _CHOICES[policy["type"]]
    if not policy.get("name"):
        raise BadRequestError("tool_choice.name: Field required.", "tool_choice.name")
    return {"type": "function", "function": {"name": policy["name"]}}


def _blocks(content: list[Json] | str | None) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _system_text(content: list[Json] | str) -> str:
    texts = (_METADATA_LINE.sub("", block["text"]) for block in _blocks(content))
    return "\n".join(filter(None, texts))


def _joined(turns: Iterable[Json]) -> list[Json]:
    """In this API, turns in a row with the same role are one."""
    joined: list[Json] = []
    for turn in turns:
        if not joined or joined[-1]["role"] != turn["role"]:
            joined.append({"role": turn["role"], "content": []})
        joined[-1]["content"] += _blocks(turn["content"])
    return joined


def _messages(turn: Json) -> list[Json]:
    """A tool's result is a message of its own. Templates take its images only from the user."""
    results, parts, calls, thoughts = [], [], [], []
    for block in turn["content"]:
        kind = block["type"]
        _check_place(kind, turn["role"])
        if kind == "tool_result":
            shown = list(map(_part, _blocks(block.get("content"))))
            results.append(_result(block, [part["text"] for part in shown if "text" in part]))
            parts += [part for part in shown if "text" not in part]
        elif kind == "tool_use":
            function = {"name": block["name"], "arguments": block["input"]}
            calls.append({"id": block["id"], "function": function})
        elif kind == "thinking":
            thoughts.append(block["thinking"])
        elif kind != "redacted_thinking":
            parts.append(_part(block))
    if results and not parts:
        return results
    if turn["role"] == "system":
        return [{"role": "system", "content": _system_text(parts)}]
    extras = {"tool_calls": calls or None, "reasoning_content": "\n".join(thoughts) or None}
    return [*results, {"role": turn["role"], "content": parts, **extras}]


def _check_place(kind: str, role: str) -> None:
    roles = {"text": role, "tool_use": "assistant", "thinking": "assistant"}
    if kind != "redacted_thinking" and role != roles.get(kind, "user"):
        raise BadRequestError(f"messages: a {role} turn cannot hold a {kind} block.", "messages")


def _result(block: Json, texts: list[str]) -> Json:
    text = ("Error: " if block.get("is_error") else "") + "\n".join(texts)
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": text}


def _part(block: Json) -> Json:
    source = block.get("source", {})
    match block["type"]:
        case "image" if source["type"] == "url":
            return {"type": "image_url", "image_url": source["url"]}
        case "image":
            url = f"data:{source['media_type']};base64,{source['data']}"
            return {"type": "image_url", "image_url": url}
        case "document":
            pieces = (block.get("title"), block.get("context"), source["data"])
            return {"type": "text", "text": "\n".join(filter(None, pieces))}
        case "tool_reference":
            return {"type": "text", "text": block["tool_name"]}
    return {"type": "text", "text": block["text"]}
