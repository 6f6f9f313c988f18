"""From Ollama's bodies to our `Request`, and from our fields' names to Ollama's."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from tokenmill.api.facts import Use
from tokenmill.catalog.ollama_settings import effective_options
from tokenmill.contracts.errors import BadRequestError, FieldPath, reported_as
from tokenmill.frontend.fields import ANY_OBJECT
from tokenmill.frontend.request import (
    Chat,
    Completions,
    JsonSchema,
    Request,
    effort_variables,
    options_in,
)
from tokenmill.frontend.validation import validate
from tokenmill.server.bodies import Json, without_nulls
from tokenmill.server.foreign_fields import rename
from tokenmill.server.ollama.leniency import tool_parameters
from tokenmill.server.ollama.schema import (
    GenerateBody,
    GenerationBody,
    ModelBody,
    OllamaChatBody,
    OllamaMessage,
    OllamaOptions,
    OllamaTool,
    WindowOption,
)
from tokenmill.text.messages import EarlierCall, Image, Message, ToolDefinition

# Ollama's names for options. Ours are taken too, since wde's clients send them.
_OUR_NAMES = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_OLLAMA_NAMES = {ours: name for name, ours in _OUR_NAMES.items()}
_BARE_PROMPT = re.compile(r"\{\{-?\s*\.Prompt\s*-?\}\}")


def to_request(body: GenerationBody, given: Chat | Completions) -> tuple[Request, list[str]]:
    """Our request, and the names of the fields without effect."""
    fields = effective_options(body.get("options"))
    rename(fields, _OUR_NAMES)
    options, ignored = _split_options(fields, OllamaOptions)
    if body.get("top_logprobs") and not body.get("logprobs"):
        ignored.append("top_logprobs")
    if body.get("shift"):
        ignored.append("shift")
    request = Request(
        given,
        options_in(options),
        format=_format(body.get("format")),
        logprobs=(body.get("top_logprobs") or 0) if body.get("logprobs") else None,
        cache_salt=options.get("cache_salt") or "",
        context_window=options.get("num_ctx"),
    )
    return request, ignored


def pooling_window(body: ModelBody) -> tuple[int | None, list[str]]:
    """`num_ctx`, and the names of the other options, which mean nothing to an encoder."""
    options, ignored = _split_options(effective_options(body.get("options")), WindowOption)
    return options.get("num_ctx"), ignored


def _split_options(fields: Json, kind: type) -> tuple[Any, list[str]]:
    known = {name: value for name, value in fields.items() if name in kind.__annotations__}
    with reported_as(_option_name):
        options: Any = validate(kind, known)
    return options, [f"options.{name}" for name in fields if name not in known]


def chat_input(body: OllamaChatBody) -> Chat:
    messages = _messages(body.get("messages") or ())
    return Chat(
        messages,
        list(map(_tool, body.get("tools") or ())),
        template_variables=_template_variables(body),
        continue_final_message=messages[-1].role == "assistant" and not messages[-1].calls,
    )


def generate_input(body: GenerateBody, use: Use) -> tuple[Chat | Completions, list[str]]:
    """The prompt, and the names of the fields for which it has no place."""
    if (template := body.get("template")) and not _BARE_PROMPT.fullmatch(template):
        raise BadRequestError.at(
            "template", " may only be {{ .Prompt }}. Send a finished prompt with raw set to true."
        )
    if use in ("chat", "caption") and not (body.get("raw") or template or body.get("suffix")):
        messages = [Message("system", [system])] if (system := body.get("system")) else []
        messages.append(Message("user", _content(body.get("prompt"), body.get("images"))))
        return Chat(messages, template_variables=_template_variables(body)), []
    for name in ("system", "images", "think") if body.get("raw") else ("images",):
        if body.get(name):
            raise BadRequestError.at(name, " needs a chat template, and no raw prompt.")
    ignored = [name for name in ("system", "think") if body.get(name)]
    return Completions([body.get("prompt") or ""], suffix=body.get("suffix")), ignored


def context_of(body: GenerateBody, use: Use) -> list[int] | None:
    """The earlier exchanges. None where a reply has no `context`."""
    if use in ("chat", "complete") and not body.get("raw") and not body.get("suffix"):
        return body.get("context") or []
    if body.get("context"):
        problem = " needs a model that continues text, and goes with neither raw nor suffix."
        raise BadRequestError.at("context", problem)
    return None


def field_name(body: Mapping[str, Any], path: FieldPath) -> FieldPath:
    is_chat = "messages" in body
    match path:
        case ("messages", number, "content", index):
            return ("messages", number, "images", index) if is_chat else ("images", index)
        case ("messages" | "prompts" | "continue_final_message", *_):
            return ("messages",) if is_chat else ("prompt",)
        case ("context_window",):
            return ("options", "num_ctx")
        case ("format", *_):
            return ("format",)
        case ("tools", index, *rest):
            return ("tools", index, "function", *rest)
        case ("input", *_) if "prompt" in body:
            return ("prompt",)
        case ("documents", *_):
            return ("passage",)
        case (name, *_) if name in OllamaOptions.__annotations__:
            return _option_name(path)
    return path


def _option_name(path: FieldPath) -> FieldPath:
    return ("options", _OLLAMA_NAMES.get(str(path[0]), path[0]), *path[1:])


def _format(format: dict[str, Any] | str | None) -> JsonSchema | None:
    if format is None or format == "":
        return None
    return ANY_OBJECT if isinstance(format, str) else JsonSchema(format, strict=False)


def _template_variables(body: GenerationBody) -> dict[str, Any]:
    think = body.get("think")
    return {"enable_thinking": think} if isinstance(think, bool) else effort_variables(think)


def _messages(turns: Iterable[OllamaMessage]) -> list[Message]:
    """Ollama pairs calls and results by name and order, and templates by id."""
    messages = []
    unanswered: list[EarlierCall] = []
    for number, turn in enumerate(turns):
        calls = [
            EarlierCall(
                call.get("id") or f"call_{number}_{index}",
                call["function"]["name"],
                call["function"].get("arguments"),
            )
            for index, call in enumerate(turn.get("tool_calls") or ())
        ]
        unanswered = list(calls) or unanswered
        call_id, extras = None, {}
        if turn["role"] == "tool":
            call_id = turn.get("tool_call_id") or _take_call(unanswered, turn.get("tool_name"))
            extras = without_nulls({"name": turn.get("tool_name")})
        content = _content(turn.get("content"), turn.get("images"))
        messages.append(
            Message(turn["role"], content, turn.get("thinking"), calls, call_id, extras)
        )
    return messages


def _take_call(unanswered: list[EarlierCall], name: str | None) -> str | None:
    """Remove the call that a result of this tool belongs to, and return its id."""
    for index, call in enumerate(unanswered):
        if not name or name == call.name:
            return unanswered.pop(index).id
    return None


def _content(text: str | None, images: list[str] | None) -> list[str | Image]:
    return [*(Image(f"data:image/*;base64,{image}") for image in images or ()), text or ""]


def _tool(tool: OllamaTool) -> ToolDefinition:
    """Ollama enforces no schema, so one that cannot be enforced in full is no error."""
    function = tool["function"]
    return ToolDefinition(
        function["name"],
        function.get("description"),
        tool_parameters(function.get("parameters")),
        function.get("strict"),
    )
