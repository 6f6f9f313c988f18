"""Names the options within a request's objects that have no effect."""

from collections.abc import Iterator

from tokenmill.server.anthropic.schema import (
    OutputConfig,
    ThinkingPolicy,
    ToolDescription,
    ToolPolicy,
)
from tokenmill.server.bodies import Json

_OBJECTS: dict[str, type] = {
    "thinking": ThinkingPolicy,
    "tool_choice": ToolPolicy,
    "output_config": OutputConfig,
}


def nested_options(fields: Json) -> list[str]:
    """`fields` are as they were sent, since validation drops these options, and have passed it."""
    names = [
        f"{owner}.{name}"
        for owner, kind in _OBJECTS.items()
        for name in _unknown(fields.get(owner) or {}, kind)
    ]
    for tool in fields.get("tools") or ():
        if tool.get("type") in (None, "custom"):  # Any other is named as a whole.
            names += [f"tools.{name}" for name in _unknown(tool, ToolDescription)]
    if any(_asks_for_citations(turn["content"]) for turn in fields["messages"]):
        names.append("citations")
    return list(dict.fromkeys(names))


def _unknown(given: Json, kind: type) -> Iterator[str]:
    """`cache_control` is not reported as ignored, because every prompt is cached anyway."""
    known = {*kind.__annotations__, "cache_control"}
    return (name for name, value in given.items() if name not in known and value is not None)


def _asks_for_citations(content: list[Json] | str | None) -> bool:
    for block in content if isinstance(content, list) else ():
        match block:
            case {"citations": {"enabled": True}}:
                return True
            case {"type": "tool_result"} if _asks_for_citations(block.get("content")):
                return True
    return False
