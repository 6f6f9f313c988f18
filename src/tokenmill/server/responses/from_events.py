"""From our events to a response, and to the server-sent events that stream it."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

from tokenmill.contracts.request import RequestStats
from tokenmill.frontend.custom_tools import custom_input
from tokenmill.frontend.events import (
    Call,
    ChoiceEnd,
    End,
    Event,
    Logprobs,
    Reasoning,
    ScoredToken,
    Text,
    new_call_id,
)
from tokenmill.server.bodies import Json
from tokenmill.server.errors import ApiError, openai_body
from tokenmill.server.event_stream import sse
from tokenmill.server.replies import ascii_json
from tokenmill.server.responses.schema import ResponseBody
from tokenmill.server.responses.to_request import Toolbox, ToolOrigin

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


class _Emit(Protocol):
    def __call__(self, kind: str, /, **fields: Any) -> None:
        """Send an event. Its fields are serialized at once, so they may change afterwards."""


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class _OutputItem(ABC):
    def __init__(self, emit: _Emit, index: int, prefix: str, fields: Json) -> None:
        self.json = {"id": new_id(prefix), "status": "in_progress", **fields}
        self._emit = emit
        self._index = index
        self._pieces: list[str] = []
        emit("response.output_item.added", output_index=index, item=self.json)

    def add(self, piece: str) -> None:
        self._pieces.append(piece)
        self._on_piece(piece)

    def close(self, status: str) -> None:
        self._on_whole("".join(self._pieces))
        self.json["status"] = status
        self._emit("response.output_item.done", output_index=self._index, item=self.json)

    def _event(self, kind: str, /, **fields: Any) -> None:
        self._emit(f"response.{kind}", item_id=self.json["id"], output_index=self._index, **fields)

    @abstractmethod
    def _on_piece(self, piece: str) -> None: ...

    @abstractmethod
    def _on_whole(self, text: str) -> None: ...


class _TextItem(_OutputItem):
    def __init__(self, emit: _Emit, index: int, prefix: str, fields: Json, part: Json) -> None:
        super().__init__(emit, index, prefix, fields | {"content": []})
        self._part: Json = part | {"text": ""}
        self._event("content_part.added", content_index=0, part=self._part)

    def _finish_part(self, text: str, **fields: Any) -> None:
        self._part["text"] = text
        self.json["content"] = [self._part]
        self._event(f"{self._part['type']}.done", content_index=0, text=text, **fields)
        self._event("content_part.done", content_index=0, part=self._part)


class _ReasoningItem(_TextItem):
    def __init__(self, emit: _Emit, index: int) -> None:
        fields = {"type": "reasoning", "summary": []}
        super().__init__(emit, index, "rs", fields, {"type": "reasoning_text"})

    def _on_piece(self, piece: str) -> None:
        self._event("reasoning_text.delta", content_index=0, delta=piece)

    def _on_whole(self, text: str) -> None:
        self._finish_part(text)


class _MessageItem(_TextItem):
    def __init__(self, emit: _Emit, index: int) -> None:
        part = {"type": "output_text", "annotations": [], "logprobs": []}
        super().__init__(emit, index, "msg", {"type": "message", "role": "assistant"}, part)
        self._sent_logprobs = 0

    def add_logprobs(self, logprobs: Sequence[ScoredToken]) -> None:
        self._part["logprobs"] += logprobs

    def _on_piece(self, piece: str) -> None:
        logprobs = self._part["logprobs"][self._sent_logprobs :]
        self._sent_logprobs += len(logprobs)
        self._event("output_text.delta", content_index=0, delta=piece, logprobs=logprobs)

    def _on_whole(self, text: str) -> None:
        self._finish_part(text, logprobs=self._part["logprobs"])


def _call_fields(call_id: str, origin: ToolOrigin) -> Json:
    namespace = {"namespace": origin.namespace} if origin.namespace else {}
    return {"call_id": call_id, "name": origin.name, **namespace}


class _FunctionCallItem(_OutputItem):
    def __init__(self, emit: _Emit, index: int, call_id: str, origin: ToolOrigin) -> None:
        fields = {"type": "function_call", "arguments": "", **_call_fields(call_id, origin)}
        super().__init__(emit, index, "fc", fields)

    def _on_piece(self, piece: str) -> None:
        self._event("function_call_arguments.delta", delta=piece)

    def _on_whole(self, text: str) -> None:
        self.json["arguments"] = text
        self._event("function_call_arguments.done", name=self.json["name"], arguments=text)


class _CustomCallItem(_OutputItem):
    def __init__(self, emit: _Emit, index: int, call_id: str, origin: ToolOrigin) -> None:
        fields = {"type": "custom_tool_call", "input": "", **_call_fields(call_id, origin)}
        super().__init__(emit, index, "ctc", fields)

    def _on_piece(self, piece: str) -> None:
        """The pieces are JSON around the input, which is sent once it is whole."""

    def _on_whole(self, text: str) -> None:
        self.json["input"] = custom_input(text)
        self._event("custom_tool_call_input.delta", delta=self.json["input"])
        self._event("custom_tool_call_input.done", input=self.json["input"])


_Text = TypeVar("_Text", _MessageItem, _ReasoningItem)


class ResponseWriter:
    """Builds `response`, and gathers the server-sent events until they are taken."""

    def __init__(self, response_id: str, model: str, body: ResponseBody, toolbox: Toolbox) -> None:
        echoed = {name: body.get(name, usual) for name, usual in _ECHOED_DEFAULTS.items()}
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
        self._streams = bool(body.get("stream"))
        self._events: list[str] = []
        self._sequence_number = 0
        self._item: _OutputItem | None = None
        self._logprobs: list[ScoredToken] = []
        self._is_cut_off = False
        self._emit("response.created", response=self.response)
        self._emit("response.in_progress", response=self.response)

    def take_events(self) -> str:
        events, self._events = self._events, []
        return "".join(events)

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            match event:
                case Text():
                    message = self._continued(_MessageItem)
                    message.add_logprobs(self._logprobs)
                    message.add(event.text)
                    self._logprobs = []
                case Reasoning():
                    self._continued(_ReasoningItem).add(event.text)
                    self._logprobs = []
                case Call():
                    self._add_call(event)
                case Logprobs():
                    self._logprobs += event.tokens
                case ChoiceEnd():
                    self._is_cut_off = event.reason == "length"
                case End():
                    self.response["usage"] = _usage(event.stats)

    def finish(self) -> None:
        status = "incomplete" if self._is_cut_off else "completed"
        if self._item is None:
            self._continued(_MessageItem)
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
        fields = {"code": error.code, "message": str(error), "param": error.param}
        self._emit("error", **fields, **openai_body(error))

    def _add_call(self, call: Call) -> None:
        if call.name is not None:
            origin = self._toolbox.origins[call.name]
            kind = _CustomCallItem if origin.is_custom else _FunctionCallItem
            self._open(kind, new_call_id(), origin)
        if call.arguments and self._item is not None:
            self._item.add(call.arguments)

    def _continued(self, kind: type[_Text]) -> _Text:
        if not isinstance(self._item, kind):
            self._open(kind)
        assert isinstance(self._item, kind)
        return self._item

    def _open(self, kind: type[_OutputItem], *details: Any) -> None:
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
        if not self._streams:
            return
        data = {"type": kind, "sequence_number": self._sequence_number, **fields}
        self._events.append(sse(ascii_json(data), kind))
        self._sequence_number += 1


def _usage(stats: RequestStats) -> Json:
    return {
        "input_tokens": stats.prompt_tokens,
        "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": stats.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
        "total_tokens": stats.prompt_tokens + stats.completion_tokens,
    }
