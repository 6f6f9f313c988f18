"""From a request for a response to our `Request`, and from our fields' names to that API's."""

from collections.abc import Iterable
from dataclasses import dataclass

from typing_extensions import TypedDict

from tokenmill.contracts.errors import FieldPath, path_text
from tokenmill.frontend.custom_tools import custom_tool
from tokenmill.frontend.fields import NamedSchema, ResponseFormat, ToolName, output_format
from tokenmill.frontend.request import (
    Chat,
    JsonSchema,
    OutputFormat,
    Request,
    ToolChoice,
    effort_variables,
    options_in,
)
from tokenmill.frontend.validation import validate
from tokenmill.server.bodies import Json
from tokenmill.server.responses.history import function_name, to_messages
from tokenmill.server.responses.schema import WITH_TOOLS, ResponseBody, ResponseTool, ToolFields
from tokenmill.text.messages import Message, ToolDefinition

_LOGPROBS = "message.output_text.logprobs"


class _Named(TypedDict):
    name: ToolName


@dataclass(frozen=True)
class ToolOrigin:
    """A function as the client has declared it."""

    name: str
    namespace: str | None
    is_custom: bool


class Toolbox:
    """The function, custom and namespace tools of a body and its items, as a list of functions."""

    def __init__(self, body: ResponseBody, items: Iterable[Json] = ()) -> None:
        self.functions: list[ToolDefinition] = []
        self.paths: list[FieldPath] = []
        """Where each function stands in the body."""
        self.origins: dict[str, ToolOrigin] = {}
        self.ignored: list[str] = []
        self._add_all(body.get("tools") or (), ("tools",))
        for item in items:
            if item.get("type") in WITH_TOOLS:
                self._add_all(item["tools"], ("input", "tools"))

    def _add_all(self, tools: Iterable[ResponseTool], path: FieldPath) -> None:
        for index, tool in enumerate(tools):
            if tool["type"] != "namespace":
                self._add(tool, (*path, index), None)
                continue
            for position, member in enumerate(tool.get("tools", ())):
                self._add(member, (*path, index, "tools", position), tool.get("name"))

    def _add(self, tool: ToolFields, path: FieldPath, namespace: str | None) -> None:
        if tool["type"] not in ("function", "custom"):  # OpenAI would run it; we cannot.
            self.ignored.append(path_text((*path, tool["type"])))
            return
        named = {"name": function_name(tool["name"], namespace)} if "name" in tool else {}
        name = validate(_Named, named, path)["name"]
        if path[0] == "input" and name in self.origins:  # Two searches may find one tool.
            return
        description, is_custom = tool.get("description"), tool["type"] == "custom"
        if is_custom:
            function = custom_tool(name, description, tool.get("format"))
        else:
            function = ToolDefinition(name, description, tool.get("parameters"), tool.get("strict"))
        self.functions.append(function)
        self.paths.append(path)
        self.origins[name] = ToolOrigin(tool["name"], namespace, is_custom)


def to_request(
    body: ResponseBody, items: Iterable[Json], toolbox: Toolbox, response_id: str
) -> Request:
    """`items` is the whole conversation, with those of earlier responses."""
    opening = [Message("system", [system])] if (system := body.get("instructions")) else []
    variables = effort_variables((body.get("reasoning") or {}).get("effort"))
    chat = Chat(
        opening + to_messages(items),
        toolbox.functions,
        _tool_choice(body),
        variables | (body.get("chat_template_kwargs") or {}),
    )
    top_logprobs = body.get("top_logprobs") or 0
    return Request(
        chat,
        options_in({**body, "max_tokens": body.get("max_output_tokens")}),
        format=_format((body.get("text") or {}).get("format")),
        logprobs=top_logprobs if top_logprobs or _LOGPROBS in (body.get("include") or ()) else None,
        cache_salt=body.get("cache_salt") or "",
        id=response_id,
    )


def field_name(toolbox: Toolbox, path: FieldPath) -> FieldPath:
    """Several items may make one message, so an error about one names only the list."""
    match path:
        case ("messages", *_):
            return ("input",)
        case ("max_tokens",):
            return ("max_output_tokens",)
        case ("logprobs",):
            return ("top_logprobs",)
        case ("format", *rest):
            return ("text", "format", *rest)
        case ("tools", int(index), *rest):
            return (*toolbox.paths[index], *rest)
    return path


def without_effect(body: ResponseBody) -> list[str]:
    names = [f"include.{name}" for name in body.get("include") or () if name != _LOGPROBS]
    if (body.get("text") or {}).get("verbosity"):
        names.append("text.verbosity")
    if (body.get("reasoning") or {}).get("summary"):
        names.append("reasoning.summary")
    return names


def _format(format: Json | None) -> OutputFormat | None:
    path = ("text", "format")
    if format is None:
        return None
    if format.get("type") == "json_schema":
        return JsonSchema(validate(NamedSchema, format, path)["schema"])
    return output_format(validate(ResponseFormat, format, path), path)


def _tool_choice(body: ResponseBody) -> ToolChoice:
    choice = body.get("tool_choice") or "auto"
    parallel = body.get("parallel_tool_calls") is not False
    if isinstance(choice, str):
        return ToolChoice(choice, None, parallel)
    if choice["type"] == "allowed_tools":
        return ToolChoice(choice["mode"], [tool["name"] for tool in choice["tools"]], parallel)
    return ToolChoice("required", [choice["name"]], parallel=False)
