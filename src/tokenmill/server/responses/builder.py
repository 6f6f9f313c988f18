"""Builds a response, and its events, from the chunks of a chat completion."""

import json
import time
from typing import Any, TypeVar

from tokenmill.api.results import ChatChunkChoice, ChatCompletionChunk, ToolCallDelta, Usage
from tokenmill.server.bodies import Json
from tokenmill.server.errors import ApiError
from tokenmill.server.event_stream import event
from tokenmill.server.responses import items
from tokenmill.server.responses.options import ResponseRequest
from tokenmill.server.responses.tools import Toolbox

_Text = TypeVar("_Text", items.Message, items.Reasoning)

_ECHOED_DEFAULTS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
}


class ResponseBuilder:
    def __init__(
        self, response_id: str, model: str, options: ResponseRequest, toolbox: Toolbox
    ) -> None:
        echoed = {name: options.get(name, usual) for name, usual in _ECHOED_DEFAULTS.items()}
        self.response: Json = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **echoed,
        }
        self._toolbox = toolbox
        self._events: list[str] = []
        self._sequence_number = 0
        self._item: items.OutputItem | None = None
        self._logprobs: list[Json] = []
        self._is_cut_off = False
        self._emit("response.created", response=self.response)
        self._emit("response.in_progress", response=self.response)

    def take_events(self) -> str:
        events, self._events = self._events, []
        return "".join(events)

    def add(self, chunk: ChatCompletionChunk) -> None:
        for choice in chunk.choices:
            self._add_choice(choice)
        if chunk.usage is not None:
            self.response["usage"] = _usage(chunk.usage)

    def finish(self) -> None:
        status = "incomplete" if self._is_cut_off else "completed"
        if self._item is None:
            self._continued(items.Message)
        self._close_item(status)
        if self._is_cut_off:
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self.response["completed_at"] = int(time.time())
        self._end(status)

    def fail(self, error: ApiError) -> None:
        self._close_item("incomplete")
        self.response["error"] = {"code": "server_error", "message": str(error)}
        self._end("failed")
        # The openai package raises only for an event with an `error` object, and the API's
        # reference has the fields beside the type.
        self._emit("error", code=error.code, message=str(error), param=error.param, **error.body())

    def _add_choice(self, choice: ChatChunkChoice) -> None:
        delta = choice.delta
        self._is_cut_off = choice.finish_reason == "length"
        if choice.logprobs is not None:
            self._logprobs += [entry.model_dump() for entry in choice.logprobs.content]
        if delta.reasoning_content:
            self._continued(items.Reasoning).add(delta.reasoning_content)
            self._logprobs = []
        if delta.content:
            message = self._continued(items.Message)
            message.add_logprobs(self._logprobs)
            message.add(delta.content)
            self._logprobs = []
        for call in delta.tool_calls or ():
            self._add_call(call)

    def _add_call(self, call: ToolCallDelta) -> None:
        if call.id is not None and call.function.name is not None:
            origin = self._toolbox.origins[call.function.name]
            self._open(
                items.CustomCall if origin.is_custom else items.FunctionCall, call.id, origin
            )
        if call.function.arguments and self._item is not None:
            self._item.add(call.function.arguments)

    def _continued(self, kind: type[_Text]) -> _Text:
        if not isinstance(self._item, kind):
            self._open(kind)
        assert isinstance(self._item, kind)
        return self._item

    def _open(self, kind: type[items.OutputItem], *details: Any) -> None:
        self._close_item("completed")
        self._item = kind(self._emit, len(self.response["output"]), *details)
        self.response["output"].append(self._item.json)

    def _close_item(self, status: str) -> None:
        if self._item is not None:
            self._item.close(status)
            self._item = None

    def _end(self, status: str) -> None:
        self.response["status"] = status
        self._emit(f"response.{status}", response=self.response)

    def _emit(self, kind: str, /, **fields: Any) -> None:
        data = {"type": kind, "sequence_number": self._sequence_number, **fields}
        self._events.append(event(json.dumps(data), kind))
        self._sequence_number += 1


def _usage(usage: Usage) -> Json:
    cached = usage.prompt_tokens_details.cached_tokens
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": usage.completion_tokens_details.model_dump(),
        "total_tokens": usage.total_tokens,
    }
