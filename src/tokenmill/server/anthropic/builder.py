"""Builds a message, and the events that describe it, from a chat's chunks."""

import json
from collections.abc import Collection

from tokenmill.api.results import ChatChunkChoice, ChatCompletionChunk, ToolCallDelta
from tokenmill.server.bodies import Json, whole_arguments
from tokenmill.server.event_stream import event

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTA_FIELDS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessageBuilder:
    """Each method returns the events for its step."""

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

    def start(self, prompt_tokens: int) -> str:
        """How much of the prompt was cached is known only at the end."""
        self.message["usage"] = _usage(prompt_tokens, 0, 0)
        return _event("message_start", message=self.message)

    def add(self, chunk: ChatCompletionChunk) -> str:
        if (usage := chunk.usage) is not None:
            cached = usage.prompt_tokens_details.cached_tokens
            self.message["usage"] = _usage(usage.prompt_tokens, cached, usage.completion_tokens)
        return "".join(map(self._add_choice, chunk.choices))

    def finish(self) -> str:
        ending = {name: self.message[name] for name in ("stop_reason", "stop_sequence")}
        last = _event("message_delta", delta=ending, usage=self.message["usage"])
        return self._close() + last + _event("message_stop")

    def _add_choice(self, choice: ChatChunkChoice) -> str:
        delta, events = choice.delta, ""
        if delta.reasoning_content:
            events += self._write({"type": "thinking", "thinking": "", "signature": ""})
            events += self._extend(delta.reasoning_content)
        if delta.content:
            events += self._write({"type": "text", "text": ""}) + self._extend(delta.content)
        events += "".join(map(self._add_call, delta.tool_calls or ()))
        if choice.finish_reason == "stop" and choice.stop_reason in self._stop_sequences:
            self.message |= {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
        elif choice.finish_reason is not None:
            self.message["stop_reason"] = _STOP_REASONS[choice.finish_reason]
        return events

    def _add_call(self, call: ToolCallDelta) -> str:
        events = ""
        if call.id is not None:
            call_id = call.id.replace("call_", "toolu_")
            block: Json = {
                "type": "tool_use",
                "id": call_id,
                "name": call.function.name,
                "input": {},
            }
            events = self._begin(block)
        return events + (self._extend(call.function.arguments) if call.function.arguments else "")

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
    return event(json.dumps({"type": kind, **fields}), kind)
