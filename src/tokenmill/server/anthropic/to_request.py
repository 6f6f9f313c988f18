"""From a request for a message to our `Request`, and from our fields' names to Anthropic's."""

from typing import Any

from tokenmill.contracts.errors import BadRequestError, FieldPath
from tokenmill.frontend.request import Chat, JsonSchema, Request, ToolChoice, options_in
from tokenmill.server.anthropic.history import left_out, to_messages
from tokenmill.server.anthropic.schema import CountBody, MessageBody, ToolDescription, ToolPolicy
from tokenmill.text.messages import ToolDefinition


def to_request(body: MessageBody, message_id: str) -> Request:
    format = (body.get("output_config") or {}).get("format") or body.get("output_format")
    budget = thinking.get("budget_tokens") if (thinking := body.get("thinking")) else None
    return Request(
        to_chat(body),
        options_in({**body, "stop": body.get("stop_sequences"), "thinking_token_budget": budget}),
        format=JsonSchema(format["schema"]) if format else None,
        cache_salt=body.get("cache_salt") or "",
        id=message_id,
    )


def to_chat(body: CountBody) -> Chat:
    messages = to_messages(body)
    return Chat(
        messages,
        [_tool(place, tool) for place, tool in _custom_tools(body)],
        _tool_choice(body.get("tool_choice") or {"type": "auto"}),
        _template_variables(body) | (body.get("chat_template_kwargs") or {}),
        continue_final_message=messages[-1].role == "assistant" and not messages[-1].calls,
    )


def field_name(body: CountBody, path: FieldPath) -> FieldPath:
    """A turn may become several messages, so an error about one names only the list."""
    match path:
        case ("messages" | "continue_final_message", *_):
            return ("messages",)
        case ("format", *rest):
            return ("output_config", "format", *rest)
        case ("tools", int(index), field):
            place, _ = _custom_tools(body)[index]
            return ("tools", place, "input_schema" if field == "parameters" else field)
        case ("stop",):
            return ("stop_sequences",)
        case ("thinking_token_budget",):
            return ("thinking", "budget_tokens")
    return path


def without_effect(body: CountBody) -> list[str]:
    used = dict(_custom_tools(body))
    names = [
        f"tools[{place}]" for place in range(len(body.get("tools") or ())) if place not in used
    ]
    return names + left_out(body)


def _custom_tools(body: CountBody) -> list[tuple[int, ToolDescription]]:
    """Each with its place in `tools`. Only Anthropic has the definitions of the others."""
    tools = enumerate(body.get("tools") or ())
    return [(place, tool) for place, tool in tools if tool.get("type") in (None, "custom")]


def _tool(place: int, tool: ToolDescription) -> ToolDefinition:
    if "name" not in tool:
        raise BadRequestError.at(("tools", place, "name"), ": Field required.")
    return ToolDefinition(
        tool["name"], tool.get("description"), tool.get("input_schema"), tool.get("strict")
    )


def _tool_choice(policy: ToolPolicy) -> ToolChoice:
    kind = policy["type"]
    if kind != "tool":
        parallel = not policy.get("disable_parallel_tool_use")
        return ToolChoice("required" if kind == "any" else kind, None, parallel)
    if not (name := policy.get("name")):
        raise BadRequestError.at(("tool_choice", "name"), ": Field required.")
    return ToolChoice("required", [name], parallel=False)


def _template_variables(body: CountBody) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if thinking := body.get("thinking"):
        variables["enable_thinking"] = thinking["type"] != "disabled"
    if effort := (body.get("output_config") or {}).get("effort"):
        variables["reasoning_effort"] = effort
    return variables
