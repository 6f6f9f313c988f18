"""From our events to Ollama's records for a reply, whole or in pieces."""

import time
from collections.abc import Iterable
from datetime import datetime, timezone

from tokenmill.contracts.request import RequestStats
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
from tokenmill.server.bodies import Json, whole_arguments
from tokenmill.server.replies import ascii_json


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


class RecordWriter:
    """Each record holds what has come since the one before."""

    def __init__(self, model: str, is_chat: bool) -> None:
        self._model = model
        self._is_chat = is_chat
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._logprobs: list[ScoredToken] = []
        self._calls: list[tuple[Call, list[str]]] = []
        """The first piece of each call, and all the pieces of its arguments."""
        self._stats: RequestStats | None = None
        self._context: list[int] | None = None
        self.done_reason = "stop"

    @property
    def has_news(self) -> bool:
        return bool(self._text or self._thinking or self._logprobs)

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            match event:
                case Text():
                    self._text.append(event.text)
                case Reasoning():
                    self._thinking.append(event.text)
                case Logprobs():
                    self._logprobs += event.tokens
                case Call(name=None):
                    self._calls[-1][1].append(event.arguments)
                case Call():
                    self._calls.append((event, [event.arguments]))
                case ChoiceEnd(reason="length"):
                    self.done_reason = "length"
                case End():
                    self._stats, self._context = event.stats, event.context

    def record(self, with_calls: bool = False) -> Json:
        """A call is sent only once it is whole."""
        text = "".join(self._text)
        parts = {
            "thinking": "".join(self._thinking),
            "tool_calls": with_calls and self._take_calls(),
        }
        present = {name: part for name, part in parts.items() if part}
        record: Json = {"model": self._model, "created_at": timestamp(time.time()), "done": False}
        if self._logprobs:
            record["logprobs"] = self._logprobs
        self._text, self._thinking, self._logprobs = [], [], []
        if self._is_chat:
            return record | {"message": {"role": "assistant", "content": text, **present}}
        return record | {"response": text, **present}

    def last_record(self, seconds: float) -> Json:
        """`seconds` have passed since the request arrived."""
        record = self.record(with_calls=True) | {"done": True, "done_reason": self.done_reason}
        if self._context is not None:
            record["context"] = self._context
        if (stats := self._stats) is None:
            return record
        return record | {
            "total_duration": nanoseconds(seconds),
            "load_duration": nanoseconds(max(0, seconds - stats.total_seconds)),
            "prompt_eval_count": stats.prompt_tokens,
            "prompt_eval_duration": nanoseconds(stats.queue_seconds + stats.prefill_seconds),
            "eval_count": stats.completion_tokens,
            "eval_duration": nanoseconds(stats.decode_seconds),
        }

    def _take_calls(self) -> list[Json]:
        """All but one that the token limit has cut."""
        calls, self._calls = self._calls, []
        whole = []
        for call, pieces in calls:
            if (arguments := whole_arguments("".join(pieces))) is not None:
                function = {"index": call.index, "name": call.name, "arguments": arguments}
                whole.append({"id": new_call_id(), "function": function})
        return whole


def ndjson_line(record: Json) -> str:
    return ascii_json(record) + "\n"
