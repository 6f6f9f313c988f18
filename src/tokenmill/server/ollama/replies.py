"""Ollama's records for a reply, whole or in pieces."""

import time
from dataclasses import dataclass, field
from datetime import datetime, timezone

from tokenmill.api.results import (
    ChatChunkChoice,
    ChatCompletionChunk,
    Completion,
    CompletionChoice,
    Usage,
)
from tokenmill.server.bodies import Json, whole_arguments


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


@dataclass
class _Unsent:
    text: list[str] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)


class Reply:
    """Gathers chunks. Each record holds what has come since the one before."""

    def __init__(self, model: str, is_chat: bool) -> None:
        self._model = model
        self._is_chat = is_chat
        self._unsent = _Unsent()
        self._calls: list[tuple[Json, list[str]]] = []
        self.usage: Usage | None = None
        self.done_reason = "stop"

    @property
    def has_news(self) -> bool:
        return any(vars(self._unsent).values())

    def add(self, chunk: ChatCompletionChunk | Completion) -> None:
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices:
            if choice.finish_reason == "length":
                self.done_reason = "length"
            if isinstance(choice, CompletionChoice):
                self._unsent.text += filter(None, [choice.text])
            else:
                self._add_chat(choice)

    def record(self, with_calls: bool = False) -> Json:
        """A call is sent only once it is whole."""
        unsent, self._unsent = self._unsent, _Unsent()
        text = "".join(unsent.text)
        parts = {"thinking": "".join(unsent.thinking), "tool_calls": with_calls and self._whole()}
        present = {name: part for name, part in parts.items() if part}
        record: Json = {"model": self._model, "created_at": timestamp(time.time()), "done": False}
        if unsent.logprobs:
            record["logprobs"] = unsent.logprobs
        if self._is_chat:
            return record | {"message": {"role": "assistant", "content": text, **present}}
        return record | {"response": text, **present}

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def last_record(self, seconds: float) -> Json:
        record = self.record(with_calls=True) | {"done": True, "done_reason": self.done_reason}
        if self.usage is None:
            return record
        timings = self.usage.extra or {}
        first_token, in_engine = timings["ttft_s"], timings["end_to_end_latency_s"]
        return record | {
            "total_duration": nanoseconds(seconds),
            "load_duration": nanoseconds(max(0, seconds - in_engine)),
            "prompt_eval_count": self.usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(first_token),
            "eval_count": self.usage.completion_tokens,
            "eval_duration": nanoseconds(in_engine - first_token),
        }

    def _add_chat(self, choice: ChatChunkChoice) -> None:
        delta, unsent = choice.delta, self._unsent
        unsent.text += filter(None, [delta.content])
        unsent.thinking += filter(None, [delta.reasoning_content])
        if choice.logprobs is not None:
            unsent.logprobs += [entry.model_dump() for entry in choice.logprobs.content]
        for call in delta.tool_calls or ():
            if call.id is not None:
                function = {"index": call.index, "name": call.function.name}
                self._calls.append(({"id": call.id, "function": function}, []))
            self._calls[-1][1].append(call.function.arguments)

    def _whole(self) -> list[Json]:
        """Take the calls, but for one that the token limit has cut."""
        calls, self._calls = self._calls, []
        for call, pieces in calls:
            call["function"]["arguments"] = whole_arguments("".join(pieces))
        return [call for call, _ in calls if call["function"]["arguments"] is not None]
