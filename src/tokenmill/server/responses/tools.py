"""A response's tools as chat functions."""

from dataclasses import dataclass, field
from typing import Any

from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.bodies import Json
from tokenmill.server.responses.options import ResponseRequest, ToolFields

CUSTOM_INPUT = "input"
"""A custom tool takes free text, which is this one argument of its function."""
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
}


@dataclass(frozen=True)
class Origin:
    name: str
    namespace: str | None
    is_custom: bool


@dataclass
class Toolbox:
    functions: list[Json] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    """Where each function stands in the request."""
    origins: dict[str, Origin] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)

    def add(self, tool: ToolFields, path: str, namespace: str | None = None) -> None:
        if tool["type"] not in ("function", "custom"):  # OpenAI would run it; we cannot.
            self.ignored.append(f"{path}.{tool['type']}")
            return
        if "name" not in tool:
            raise BadRequestError(f"{path}.name: Field required.", f"{path}.name")
        keys = ("description", "parameters", "strict")
        function: Json = {"name": function_name(tool["name"], namespace)}
        function |= {key: tool.get(key) for key in keys if tool.get(key) is not None}
        if tool["type"] == "custom":
            function["parameters"] = _CUSTOM_PARAMETERS
            if grammar := (tool.get("format") or {}).get("definition"):
                told = f"{function.get('description', '')}\nThe input's grammar:\n{grammar}"
                function["description"] = told.lstrip()
                self.ignored.append(f"{path}.format")
        self.functions.append({"type": "function", "function": function})
        self.paths.append(path)
        self.origins[function["name"]] = Origin(tool["name"], namespace, tool["type"] == "custom")


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def toolbox_of(options: ResponseRequest) -> Toolbox:
    toolbox = Toolbox()
    for index, tool in enumerate(options.get("tools") or ()):
        if tool["type"] != "namespace":
            toolbox.add(tool, f"tools[{index}]")
            continue
        for position, member in enumerate(tool.get("tools", ())):
            toolbox.add(member, f"tools[{index}].tools[{position}]", tool.get("name"))
    return toolbox


def chat_tool_choice(options: ResponseRequest) -> Any:
    def named(name: str) -> Json:
        return {"type": "function", "function": {"name": name}}

    choice = options.get("tool_choice")
    if choice is None or isinstance(choice, str):
        return choice
    if choice["type"] != "allowed_tools":
        return named(choice["name"])
    allowed = {"mode": choice["mode"], "tools": [named(tool["name"]) for tool in choice["tools"]]}
    return {"type": "allowed_tools", "allowed_tools": allowed}
