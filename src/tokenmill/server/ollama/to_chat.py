"""From Ollama's requests to the arguments of a chat or a plain completion."""

from collections.abc import Iterable, Mapping
from typing import Any

from tokenmill.api.options import CommonOptions
from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.bodies import Json, split_known, without_nulls
from tokenmill.server.dialect import UNSUPPORTED, refuse_unsupported, rename

# Ollama's names, beside the engine's own, which wde's clients send.
_RENAMED = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_SAMPLING = CommonOptions.__annotations__.keys() - {
    *("model", "n", "stream_options", "response_format", "request_id", "extra_body"),
    "prompt_logprobs",
}
OWN_NAMES = {
    "max_tokens": "options.num_predict",
    "repetition_penalty": "options.repeat_penalty",
    r"response_format(\.schema)?": "format",
}


def common_arguments(request: Mapping[str, Any]) -> tuple[Json, list[str]]:
    """Also returns the names of the options without effect."""
    options = without_nulls(request.get("options") or {})
    refuse_unsupported(options, UNSUPPORTED | {"n": 1})
    for name in ("num_predict", "seed"):  # Below zero they are switched off.
        if isinstance(options.get(name), int) and options[name] < 0:
            del options[name]
    rename(options, _RENAMED)
    arguments, ignored = split_known(options, _SAMPLING)
    if format := request.get("format"):
        schema = None if format == "json" else format
        arguments["response_format"] = {"type": "json_object", "schema": schema}
    return arguments, [f"options.{name}" for name in ignored]


def chat_arguments(request: Mapping[str, Any], turns: Iterable[Mapping[str, Any]]) -> Json:
    messages, think = _messages(turns), request.get("think")
    last = messages[-1]
    return {
        "messages": messages,
        "tools": list(map(_tool, request.get("tools") or ())),
        "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
        "reasoning_effort": think if isinstance(think, str) else None,
        "chat_template_kwargs": {"enable_thinking": think} if isinstance(think, bool) else None,
        "logprobs": request.get("logprobs"),
        "top_logprobs": request.get("top_logprobs"),
    }


def turns_of_prompt(request: Mapping[str, Any]) -> list[Json]:
    system = [{"role": "system", "content": request["system"]}] if request.get("system") else []
    user = {"role": "user", "content": request.get("prompt"), "images": request.get("images")}
    return [*system, user]


def raw_arguments(request: Mapping[str, Any]) -> Json:
    for name in ("system", "images", "think", "logprobs", "top_logprobs"):
        if request.get(name):
            raise BadRequestError(f"{name} needs a chat template, and no raw prompt.", name)
    return {"prompt": request["prompt"]}


def _messages(turns: Iterable[Mapping[str, Any]]) -> list[Json]:
    """Ollama pairs calls and results by name and order, and templates by id."""
    messages = []
    unanswered: list[Json] = []
    for number, turn in enumerate(turns):
        message: Json = {"role": turn["role"], "content": _content(turn)}
        calls = [
            {"id": call.get("id") or f"call_{number}_{index}", "function": call["function"]}
            for index, call in enumerate(turn.get("tool_calls") or ())
        ]
        unanswered = list(calls) or unanswered
        if turn["role"] == "tool":
            message["name"] = turn.get("tool_name")
            message["tool_call_id"] = turn.get("tool_call_id") or _answer(unanswered, message)
        messages.append(message | {"tool_calls": calls, "reasoning_content": turn.get("thinking")})
    return messages


def _answer(unanswered: list[Json], result: Json) -> str | None:
    """Take the call that this result belongs to, and return its id."""
    for index, call in enumerate(unanswered):
        if result["name"] in (None, "", call["function"]["name"]):
            return str(unanswered.pop(index)["id"])
    return None


def _content(turn: Mapping[str, Any]) -> list[Json] | str:
    text = turn.get("content") or ""
    if not turn.get("images"):
        return text
    urls = (f"data:image/*;base64,{image}" for image in turn["images"])
    images = [{"type": "image_url", "image_url": url} for url in urls]
    return [*images, {"type": "text", "text": text}]


def _tool(tool: Json) -> Json:
    function = tool.get("function")
    if isinstance(function, dict):
        function = {"strict": False, **without_nulls(function)}
    return {"type": tool.get("type") or "function", "function": function}
