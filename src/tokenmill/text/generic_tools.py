"""Tools for a model whose template knows none, written into ordinary turns.

docs/structured-output.md quotes the wording.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from tokenmill.text.messages import PARAGRAPH, Message

_PROMPT = """\
You can call these tools:
{tools}

When a tool can help, reply with only the call, in this format:
<tool_call>[{{"name": "tool_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
When you have its result, or need no tool, answer in plain words."""
_RESULT = "The tool {name} returned: {content}"
# Without it, small models answer a result by repeating the call.
_AFTER_RESULTS = "What is the answer, in plain words?"


def with_generic_tools(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]
) -> list[Message]:
    turns: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            turns.append(_results_turn(list(run)))
            continue
        following = [_plain_turn(message) for message in run]
        if turns and following[0]["role"] == "user":  # Many templates want roles to alternate.
            turns[-1]["content"] += PARAGRAPH + following.pop(0)["content"]
        turns += following
    if not tools:
        return turns
    prompt = _PROMPT.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": prompt}, *turns]
    turns[0]["content"] += PARAGRAPH + prompt
    return turns


def _results_turn(results: Sequence[Message]) -> Message:
    lines = [_RESULT.format(name=r.get("name", "call"), content=r["content"]) for r in results]
    return {"role": "user", "content": "\n".join(lines) + PARAGRAPH + _AFTER_RESULTS}


def _plain_turn(message: Message) -> Message:
    turn = dict(message)
    parts = [turn["content"]] if turn["content"] else []
    if calls := [call["function"] for call in turn.pop("tool_calls", ())]:
        parts.append(f"<tool_call>{_json(calls)}</tool_call>")
    return turn | {"content": "\n".join(parts)}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
