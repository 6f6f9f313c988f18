"""From our events to llama.cpp's completions and embeddings."""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from tokenmill.contracts.request import RequestStats
from tokenmill.frontend.events import Choice, Event, ScoredToken, Start, Vectors, join_events
from tokenmill.frontend.request_cost import check_echoed
from tokenmill.server.bodies import Json
from tokenmill.server.llama_cpp.schema import GenerationBody, Timings
from tokenmill.server.replies import lazy_json

_PROMPT_FIELDS = ("prompt", "input_prefix", "input_suffix", "input_extra")
_NEWS = ("content", "tokens", "completion_probabilities")
_INT16_PEAK = 32760


@dataclass
class _Written:
    text: str = ""
    tokens: list[ScoredToken] = field(default_factory=list)
    stop_type: str | None = None
    stopping_word: str = ""


class CompletionWriter:
    """Collects the choices, and ends each at its first line with less than `n_indent`."""

    def __init__(
        self, body: GenerationBody, model: str, prompts: Sequence[Any], lengths: Sequence[int] = ()
    ) -> None:
        """`prompts` are as the client sent them. Several need their `lengths` in tokens."""
        self._body = body
        self._model = model
        self._prompts = prompts
        self._lengths = lengths
        self._n = body.get("n_cmpl") or 1
        self._choices = [_Written() for _ in range(len(prompts) * self._n)]
        indent = body.get("n_indent")
        self._outdent = re.compile(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t])") if indent else None
        self._settings = {name: value for name, value in body.items() if name not in _PROMPT_FIELDS}
        self._start = Start(0)
        self._times: list[float] = []
        self._is_cut = False
        self.stats: RequestStats | None = None
        """The engine's, once it has ended the request."""

    def echoed_size(self) -> int:
        """Each choice's result repeats its prompt and the settings. Refuses too much of those."""
        settings = len(lazy_json(self._settings)) * len(self._choices)
        size = settings + len(lazy_json(self._prompts)) * self._n
        check_echoed(size, "n_cmpl" if self._n > 1 else "prompt")
        return size

    @property
    def tokens(self) -> list[ScoredToken]:
        return list(chain.from_iterable(written.tokens for written in self._choices))

    @property
    def is_cut_short(self) -> bool:
        """Whether all choices have ended here, while the engine would go on."""
        return self._is_cut and self.stats is None and all(one.stop_type for one in self._choices)

    def add(self, events: Sequence[Event]) -> list[Json]:
        """The pieces of a stream. Here and in `results`, log probabilities are iterators."""
        self._times.append(time.monotonic())
        if isinstance(events[0], Start):
            self._start = events[0]
        gains, self.stats = join_events(events)
        pieces = [self._add(gain) for gain in gains if not self._choices[gain.index].stop_type]
        return [one for one in pieces if any(map(one.get, _NEWS))]

    def final_stats(self) -> RequestStats:
        """A request that is cut short has none from the engine, and no known cached tokens."""
        if self.stats is not None:
            return self.stats
        accepted, first, last = self._times[0], self._times[1], self._times[-1]
        return RequestStats(
            prompt_tokens=self._start.prompt_tokens,
            completion_tokens=sum(len(one.tokens) for one in self._choices),
            prefill_seconds=first - accepted,
            decode_seconds=last - first,
        )

    def results(self) -> Iterator[Json]:
        """A `LlamaCppCompletion` for each choice. In a stream, the pieces have had the content."""
        stats = self.final_stats()
        for index, written in enumerate(self._choices):
            is_alone, number = len(self._choices) == 1, index // self._n
            shown = _Written() if self._body.get("stream") else written
            result = self._piece(index, shown.text, shown.tokens) | {
                "stop": True,
                "model": self._model,
                "prompt": self._prompts[number],
                "generation_settings": self._settings,
                "tokens_predicted": stats.completion_tokens if is_alone else len(written.tokens),
                "tokens_evaluated": (self._lengths or [self._start.prompt_tokens])[number],
                "tokens_cached": stats.cached_tokens,
                "has_new_line": "\n" in written.text,
                "truncated": self._start.truncated_tokens > 0,
                "stop_type": written.stop_type,
                "stopping_word": written.stopping_word,
                "timings": _timings(stats).model_dump(),
            }
            yield _selected(result, self._body.get("response_fields"))

    def _add(self, gain: Choice) -> Json:
        written = self._choices[gain.index]
        start = len(written.text)
        last_line = max(0, written.text.rfind("\n"))
        written.text += gain.text
        written.tokens += gain.logprobs
        if self._outdent and (outdent := self._outdent.search(written.text, last_line)):
            written.text, written.stop_type = written.text[: outdent.end()], "limit"
            self._is_cut = True
        elif gain.stop_string is not None:
            written.stop_type, written.stopping_word = "word", gain.stop_string
        elif gain.finish_reason is not None:
            written.stop_type = "limit" if gain.finish_reason == "length" else "eos"
        return self._piece(gain.index, written.text[start:], gain.logprobs)

    def _piece(self, index: int, text: str, tokens: Sequence[ScoredToken]) -> Json:
        """A `CompletionPiece`."""
        ids = [token.id for token in tokens] if self._body.get("return_tokens") else []
        piece = {"index": index, "content": text, "tokens": ids, "stop": False, "id_slot": -1}
        if self._body.get("n_probs") and tokens:
            piece["completion_probabilities"] = map(_scored, tokens)
        return piece


def _scored(token: ScoredToken) -> Json:
    def own(one: ScoredToken) -> Json:
        return {"id": one.id, "token": one.text, "bytes": list(one.content), "logprob": one.logprob}

    return own(token) | {"top_logprobs": list(map(own, token.alternatives))}


def _timings(stats: RequestStats) -> Timings:
    def phase(name: str, tokens: int, seconds: float) -> Json:
        return {
            f"{name}_n": tokens,
            f"{name}_ms": 1000 * seconds,
            f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0,
            f"{name}_per_second": tokens / seconds if seconds else 0,
        }

    return Timings(
        cache_n=stats.cached_tokens,
        **phase("prompt", stats.prompt_tokens - stats.cached_tokens, stats.prefill_seconds),
        **phase("predicted", stats.completion_tokens, stats.decode_seconds),
    )


def _selected(result: Json, paths: Sequence[str] | None) -> Json:
    """The values at paths such as `timings/prompt_n`, each under its whole path."""
    if not paths:
        return result
    selected = {}
    for path in paths:
        value: Any = result
        for step in path.split("/"):
            value = value.get(step) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected


def embeddings_of(vectors: Vectors, norm: int) -> Iterator[Json]:
    """`norm` is the body's `embd_normalize`."""
    rows = vectors.rows.astype(np.float64)
    if norm >= 0:
        # Dividing by the peak first keeps high powers from overflowing.
        rows /= np.maximum(np.abs(rows).max(axis=1, keepdims=True), np.finfo(np.float32).tiny)
    if norm == 0:
        rows *= _INT16_PEAK
    elif norm > 0:
        rows /= np.maximum(np.linalg.norm(rows, norm, axis=1, keepdims=True), 1)
    for index, row in enumerate(rows.astype(np.float32)):
        yield {"index": index, "embedding": [row.tolist()]}
