"""A choice of a chat as OpenAI's message or delta, with calls in the form of their tools."""

from collections.abc import Mapping
from typing import Any

from tokenmill.api.openai import results
from tokenmill.frontend.custom_tools import custom_input
from tokenmill.frontend.events import Call, Choice, new_call_id


class MessageWriter:
    def __init__(self, body: Mapping[str, Any]) -> None:
        tools = body.get("tools") or ()
        self._custom_names = {tool["custom"]["name"] for tool in tools if "custom" in tool}
        self._has_functions = bool(body.get("functions"))
        self._shows_reasoning = body.get("include_reasoning") is not False
        self._held: dict[int, Call] = {}
        """By choice, a custom tool's call whose arguments are not yet whole."""

    def whole(self, choice: Choice) -> results.ChatMessage:
        message = results.ChatMessage(
            content=None if choice.calls and not choice.text else choice.text,
            reasoning_content=self._reasoning(choice),
        )
        if choice.calls and self._has_functions:
            message.function_call = _function(choice.calls[0])
        elif choice.calls:
            message.tool_calls = list(map(self._call, choice.calls))
        return message

    def delta(self, choice: Choice) -> results.ChatDelta:
        delta = results.ChatDelta(content=choice.text, reasoning_content=self._reasoning(choice))
        if choice.calls and self._has_functions:
            delta.function_call = _function_delta(choice.calls[0])
        else:
            delta.tool_calls = self._call_deltas(choice) or None
        return delta

    def _reasoning(self, choice: Choice) -> str | None:
        return choice.reasoning if choice.reasoning and self._shows_reasoning else None

    def _call(self, call: Call) -> results.ToolCall | results.CustomToolCall:
        if call.name in self._custom_names:
            return results.CustomToolCall(id=new_call_id(), custom=_custom(call))
        return results.ToolCall(id=new_call_id(), function=_function(call))

    def _call_deltas(self, choice: Choice) -> list[results.ToolCallDelta]:
        deltas = []
        for call in choice.calls:
            if call.name is not None:
                deltas += self._release(choice.index)
            if call.name in self._custom_names:
                self._held[choice.index] = call
            elif held := self._held.get(choice.index):
                held.arguments += call.arguments
            else:
                deltas.append(_call_delta(call))
        return deltas + self._release(choice.index) if choice.finish_reason else deltas

    def _release(self, choice: int) -> list[results.ToolCallDelta]:
        if (call := self._held.pop(choice, None)) is None:
            return []
        custom = _custom(call)
        return [
            results.ToolCallDelta(index=call.index, id=new_call_id(), type="custom", custom=custom)
        ]


def _function(call: Call) -> results.Function:
    return results.Function(name=str(call.name), arguments=call.arguments)


def _custom(call: Call) -> results.CustomInput:
    return results.CustomInput(name=str(call.name), input=custom_input(call.arguments))


def _function_delta(call: Call) -> results.FunctionDelta:
    return results.FunctionDelta(name=call.name, arguments=call.arguments)


def _call_delta(call: Call) -> results.ToolCallDelta:
    function = _function_delta(call)
    if call.name is None:
        return results.ToolCallDelta(index=call.index, function=function)
    return results.ToolCallDelta(
        index=call.index, id=new_call_id(), type="function", function=function
    )
