"""The items of a response's output, each with the events that stream it."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import pydantic_core

from tokenmill.server.bodies import Json
from tokenmill.server.responses.tools import CUSTOM_INPUT, Origin


class Emit(Protocol):
    def __call__(self, kind: str, /, **fields: Any) -> None:
        """Send an event. Its fields are serialized at once, so they may change afterwards."""


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class OutputItem(ABC):
    def __init__(self, emit: Emit, index: int, prefix: str, fields: Json) -> None:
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


class _TextItem(OutputItem):
    def __init__(self, emit: Emit, index: int, prefix: str, fields: Json, part: Json) -> None:
        super().__init__(emit, index, prefix, fields | {"content": []})
        self._part: Json = part | {"text": ""}
        self._event("content_part.added", content_index=0, part=self._part)

    def _finish_part(self, text: str, **fields: Any) -> None:
        self._part["text"] = text
        self.json["content"] = [self._part]
        self._event(f"{self._part['type']}.done", content_index=0, text=text, **fields)
        self._event("content_part.done", content_index=0, part=self._part)


class Reasoning(_TextItem):
    def __init__(self, emit: Emit, index: int) -> None:
        fields = {"type": "reasoning", "summary": []}
        super().__init__(emit, index, "rs", fields, {"type": "reasoning_text"})

    def _on_piece(self, piece: str) -> None:
        self._event("reasoning_text.delta", content_index=0, delta=piece)

    def _on_whole(self, text: str) -> None:
        self._finish_part(text)


class Message(_TextItem):
    def __init__(self, emit: Emit, index: int) -> None:
        part = {"type": "output_text", "annotations": [], "logprobs": []}
        super().__init__(emit, index, "msg", {"type": "message", "role": "assistant"}, part)
        self._sent_logprobs = 0

    def add_logprobs(self, logprobs: Sequence[Json]) -> None:
        self._part["logprobs"] += logprobs

    def _on_piece(self, piece: str) -> None:
        logprobs = self._part["logprobs"][self._sent_logprobs :]
        self._sent_logprobs += len(logprobs)
        self._event("output_text.delta", content_index=0, delta=piece, logprobs=logprobs)

    def _on_whole(self, text: str) -> None:
        self._finish_part(text, logprobs=self._part["logprobs"])


def _call_fields(call_id: str, origin: Origin) -> Json:
    namespace = {"namespace": origin.namespace} if origin.namespace else {}
    return {"call_id": call_id, "name": origin.name, **namespace}


class FunctionCall(OutputItem):
    def __init__(self, emit: Emit, index: int, call_id: str, origin: Origin) -> None:
        fields = {"type": "function_call", "arguments": "", **_call_fields(call_id, origin)}
        super().__init__(emit, index, "fc", fields)

    def _on_piece(self, piece: str) -> None:
        self._event("function_call_arguments.delta", delta=piece)

    def _on_whole(self, text: str) -> None:
        self.json["arguments"] = text
        self._event("function_call_arguments.done", name=self.json["name"], arguments=text)


class CustomCall(OutputItem):
    def __init__(self, emit: Emit, index: int, call_id: str, origin: Origin) -> None:
        fields = {"type": "custom_tool_call", "input": "", **_call_fields(call_id, origin)}
        super().__init__(emit, index, "ctc", fields)

    def _on_piece(self, piece: str) -> None:
        """The pieces are JSON around the input, which is sent once it is whole."""

    def _on_whole(self, text: str) -> None:
        arguments = pydantic_core.from_json(text or "{}", allow_partial="trailing-strings")
        self.json["input"] = arguments.get(CUSTOM_INPUT, "")
        self._event("custom_tool_call_input.delta", delta=self.json["input"])
        self._event("custom_tool_call_input.done", input=self.json["input"])
