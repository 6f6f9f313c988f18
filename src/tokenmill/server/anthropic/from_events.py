"""From our events to Anthropic's message, and to the server-sent events that stream it."""

import json
from collections.abc import Collection, Iterable

from tokenmill.frontend.events import (
    Call,
    ChoiceEnd,
    End,
    Event,
    Reasoning,
    Start,
    Text,
    new_call_id,
)
from tokenmill.server.bodies import Json, whole_arguments
from tokenmill.server.event_stream import sse

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTA_FIELDS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessageWriter:
    """Builds `message`. Each method returns the server-sent events for its step."""

    def __init__(self, message_id: str, model: str, stop_sequences: Collection[str]) -> None:
        self.message: Json = {
            "id": message_id,
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }
        self._stop_sequences = stop_sequences
        self._open: Json | None = None
        self._pieces: list[str] = []

    def add(self, events: Iterable[Event]) -> str:
        return "".join(map(self._add, events))

    def _add(self, event: Event) -> str:
        match event:
            case Text():
                return self._write({"type": "text", "text": ""}) + self._extend(event.text)
            case Reasoning():
                opening = self._write({"type": "thinking", "thinking": "", "signature": ""})
                return opening + self._extend(event.text)
            case Call():
                return self._add_call(event)
            case Start():  # How much of the prompt was cached is known only at the end.
                self.message["usage"] = _usage(event.prompt_tokens, 0, 0)
                return _event("message_start", message=self.message)
            case ChoiceEnd(reason="stop") if event.stop_string in self._stop_sequences:
                self.message |= {"stop_reason": "stop_sequence", "stop_sequence": event.stop_string}
            case ChoiceEnd():
                self.message["stop_reason"] = _STOP_REASONS[event.reason]
            case End(stats):
                usage = _usage(stats.prompt_tokens, stats.cached_tokens, stats.completion_tokens)
                self.message["usage"] = usage
                ending = {name: self.message[name] for name in ("stop_reason", "stop_sequence")}
                last = _event("message_delta", delta=ending, usage=usage)
                return self._close() + last + _event("message_stop")
        return ""

    def _add_call(self, call: Call) -> str:
        opening = ""
        if call.name is not None:
            call_id = new_call_id("toolu")
            opening = self._begin(
                {"type": "tool_use", "id": call_id, "name": call.name, "input": {}}
            )
        return opening + (self._extend(call.arguments) if call.arguments else "")

    def _write(self, empty: Json) -> str:
        """Go on in the open block if it is of this type."""
        is_open = self._open is not None and self._open["type"] == empty["type"]
        return "" if is_open else self._begin(empty)

    def _begin(self, block: Json) -> str:
        events = self._close()
        self._open = block
        self.message["content"].append(block)
        return events + _event("content_block_start", index=self._index, content_block=block)

    def _extend(self, piece: str) -> str:
        assert self._open is not None
        self._pieces.append(piece)
        kind, field = _DELTA_FIELDS[self._open["type"]]
        return _event("content_block_delta", index=self._index, delta={"type": kind, field: piece})

    def _close(self) -> str:
        block, text = self._open, "".join(self._pieces)
        self._open, self._pieces = None, []
        if block is None:
            return ""
        if block["type"] == "tool_use":
            block["input"] = whole_arguments(text) or {}
        else:
            block[block["type"]] = text
        return _event("content_block_stop", index=self._index)

    @property
    def _index(self) -> int:
        return len(self.message["content"]) - 1


def _usage(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> Json:
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }


def _event(kind: str, **fields: object) -> str:
    return sse(json.dumps({"type": kind, **fields}), kind)
