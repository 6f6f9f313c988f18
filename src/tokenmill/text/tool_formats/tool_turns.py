"""Rewrites tools, calls and results for chat templates that cannot take them as they are."""

import hashlib
import json
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import count, groupby
from typing import Any, Literal

from tokenmill.contracts.errors import BadRequestError
from tokenmill.contracts.reply_form import CallFormat, ReasoningFormat
from tokenmill.text.marker_patterns import marker_of, units
from tokenmill.text.messages import PARAGRAPH, Turn
from tokenmill.text.tool_formats.known import GENERIC, write_calls

Style = Literal["plain", "thought_field", "named_ids", "text_arguments", "null_content"]
"""What a template needs of an assistant's turn before it shows that turn's calls."""

# docs/structured-output.md quotes this wording.
_PROMPT = """\
You can call these tools:
{tools}

When a tool can help, reply with only the call, in this format:
{example}
When you have its result, or need no tool, answer in plain words."""
_EXAMPLE = {"name": "tool_name", "arguments": {"parameter": "value"}}
_RESULT = "The tool {name} returned: {content}"
# Without it, small models answer a result by repeating the call.
_AFTER_RESULTS = "What is the answer, in plain words?"


def with_generic_tools(messages: Sequence[Turn], tools: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """Write tools, calls and results into ordinary turns, for a template that knows none."""
    turns = with_results_from_user(with_calls_in_content(messages, GENERIC))
    return with_tool_list(turns, tools, GENERIC)


def with_tool_list(
    turns: Sequence[Turn], tools: Sequence[Mapping[str, Any]], format: CallFormat
) -> list[Turn]:
    if not tools:
        return list(turns)
    listing = "\n".join(_json(tool["function"]) for tool in tools)
    prompt = _PROMPT.format(tools=listing, example=write_calls(format, [_EXAMPLE]))
    first, *others = turns
    if first["role"] != "system":
        return [{"role": "system", "content": prompt}, *turns]
    return [first | {"content": first["content"] + PARAGRAPH + prompt}, *others]


def with_results_from_user(messages: Sequence[Turn]) -> list[Turn]:
    turns: list[Turn] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        following = list(run)
        if are_results:
            following = [_results_turn(following)]
        elif turns and following[0]["role"] == "user":  # Many templates want roles to alternate.
            turns[-1]["content"] += PARAGRAPH + following.pop(0)["content"]
        turns += following
    return turns


def _results_turn(results: Sequence[Turn]) -> Turn:
    lines = [_RESULT.format(name=r.get("name", "call"), content=r["content"]) for r in results]
    return {"role": "user", "content": "\n".join(lines) + PARAGRAPH + _AFTER_RESULTS}


def with_calls_in_content(messages: Sequence[Turn], format: CallFormat) -> list[Turn]:
    turns = [dict(message) for message in messages]
    for turn in turns:
        if calls := [call["function"] for call in turn.pop("tool_calls", ())]:
            text = turn["content"] and turn["content"] + "\n"
            turn["content"] = text + write_calls(format, calls)
    return turns


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def with_short_ids(messages: Sequence[Turn]) -> list[Turn]:
    return _with_ids(messages, lambda given: hashlib.sha256(ascii(given).encode()).hexdigest()[:9])


def _with_ids(messages: Sequence[Turn], new_id: Callable[[object], object]) -> list[Turn]:
    turns = [dict(message) for message in messages]
    for turn in turns:
        if turn["role"] == "tool":
            turn["tool_call_id"] = new_id(turn.get("tool_call_id"))
        if "tool_calls" in turn:
            turn["tool_calls"] = [c | {"id": new_id(c.get("id"))} for c in turn["tool_calls"]]
    return turns


def in_style(turns: list[Turn], style: Style) -> list[Turn]:
    if style == "named_ids":  # Kimi K2 writes a call's id in place of its name.
        return _with_named_ids(turns)
    return [_styled(turn, style) if turn["role"] == "assistant" else turn for turn in turns]


def _with_named_ids(messages: Sequence[Turn]) -> list[Turn]:
    """Clients repeat ids or give none, so a result takes the first unanswered call with its id."""
    turns = [dict(message) for message in messages]
    numbers = count()
    unanswered: defaultdict[object, deque[str]] = defaultdict(deque)
    for turn in turns:
        if "tool_calls" in turn:
            unanswered.clear()
            turn["tool_calls"] = [dict(call) for call in turn["tool_calls"]]
            for call in turn["tool_calls"]:
                named = f"functions.{call['function']['name']}:{next(numbers)}"
                unanswered[call.get("id")].append(named)
                call["id"] = named
        elif turn["role"] == "tool" and (ids := unanswered[turn.get("tool_call_id")]):
            turn["tool_call_id"] = ids.popleft()
    return turns


def with_thinking_field(turn: Turn) -> Turn:
    """gpt-oss's template refuses the field in a turn that has both text and calls."""
    if not turn.get("reasoning_content") or (turn["content"] and "tool_calls" in turn):
        return turn
    return {"thinking": turn["reasoning_content"]} | turn


def has_thoughts_and_calls(turn: Turn) -> bool:
    return "tool_calls" in turn and bool(turn.get("reasoning_content"))


def with_thoughts_in_content(messages: Sequence[Turn], format: ReasoningFormat) -> list[Turn]:
    """Put the reasoning into the text of turns with calls, whose task is still unfinished."""
    turns = []
    for turn in messages:
        if has_thoughts_and_calls(turn) and format.close not in turn["content"]:
            lines = (format.open, turn["reasoning_content"].strip(), format.close, turn["content"])
            turn = turn | {"content": "\n".join(filter(None, lines))}
        turns.append(turn)
    return turns


def _styled(turn: Turn, style: Style) -> Turn:
    if style == "thought_field":
        return {"reasoning_content": ""} | turn
    if style == "null_content" and "tool_calls" in turn:
        turn = turn | {"content": turn["content"] or None}
    if style in ("text_arguments", "null_content") and "tool_calls" in turn:
        calls = [call | {"function": dict(call["function"])} for call in turn["tool_calls"]]
        for call in calls:
            call["function"]["arguments"] = _json(call["function"]["arguments"])
        return turn | {"tool_calls": calls}
    return turn


def with_text_apart_from_calls(messages: Sequence[Turn]) -> list[Turn]:
    turns = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            turns.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        turns.append(message)
    return turns


def render_text_before_calls(
    format: CallFormat, render: Callable[[list[Turn]], str], messages: Sequence[Turn]
) -> str:
    """Render turns with a template that has no place for a text beside calls, as Mistral Nemo's.

    A mark in the name of a turn's first call shows where that turn's text belongs.
    """
    turns, texts = [], {}
    for turn in messages:
        if "tool_calls" in turn and turn["content"]:
            mark = secrets.token_hex(16)
            texts[mark] = turn["content"]
            first, *others = turn["tool_calls"]
            function = first["function"] | {"name": mark + first["function"]["name"]}
            turn = turn | {"content": "", "tool_calls": [first | {"function": function}, *others]}
        turns.append(turn)
    rest, pieces = render(turns), []
    opening = marker_of(format.starts[0]) or "".join(units(format.starts[0])[:1])
    for mark, text in texts.items():
        if (name_at := rest.find(mark)) < 0 or (calls_at := rest.rfind(opening, 0, name_at)) < 0:
            problem = "The model's chat template has no place for a text beside tool calls."
            raise BadRequestError(problem, "messages")
        pieces += [rest[:calls_at], text, rest[calls_at:name_at]]
        rest = rest[name_at:].replace(mark, "")
    return "".join([*pieces, rest])


def with_one_call_a_turn(messages: Sequence[Turn]) -> list[Turn]:
    """Give each call a turn of its own, straight before its result."""
    turns: list[Turn] = []
    waiting: dict[object, list[Turn]] = {}

    def release(*ids: object) -> None:
        for call_id in ids:
            for call in waiting.pop(call_id, ()):
                turns.append({"role": "assistant", "content": "", "tool_calls": [call]})

    for message in messages:
        if message["role"] == "tool":
            release(message.get("tool_call_id"))
        else:
            release(*waiting)
        if "tool_calls" in message:
            first, *others = message["tool_calls"]
            for call in others:
                waiting.setdefault(call.get("id"), []).append(call)
            message = message | {"tool_calls": [first]}
        turns.append(message)
    release(*waiting)
    return turns
