"""From our events to OpenAI's results, whole or in chunks."""

import base64
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np

from tokenmill.api.metrics import timings_of
from tokenmill.api.openai import results
from tokenmill.api.openai.chat_messages import MessageWriter
from tokenmill.contracts.request import RequestStats
from tokenmill.frontend.events import (
    Choice,
    Event,
    Logprobs,
    PromptLogprobs,
    ScoredToken,
    Scores,
    TokenRows,
    Vectors,
    join_events,
)
from tokenmill.ir.arrays import F32

Whole = TypeVar("Whole")
Chunk = TypeVar("Chunk")


class Writer(ABC, Generic[Whole, Chunk]):
    """Writes the results for one validated body."""

    def __init__(self, body: Mapping[str, Any], request_id: str, model: str) -> None:
        self._body = body
        self._envelope: dict[str, Any] = {"id": request_id, "model": model}

    @abstractmethod
    def whole(self, events: Sequence[Event]) -> Whole:
        """The result for all of a request's events."""

    def chunk(self, events: Sequence[Event]) -> Chunk | None:
        """The chunk for one group of events, if a stream shows it."""
        return None


def usage_of(stats: RequestStats) -> results.Usage:
    return results.Usage(
        prompt_tokens=stats.prompt_tokens,
        completion_tokens=stats.completion_tokens,
        total_tokens=stats.prompt_tokens + stats.completion_tokens,
        prompt_tokens_details=results.PromptTokensDetails(cached_tokens=stats.cached_tokens),
        completion_tokens_details=results.CompletionTokensDetails(
            reasoning_tokens=stats.reasoning_tokens
        ),
        extra=timings_of(stats),
    )


class GenerationWriter(Writer[Whole, Chunk]):
    def __init__(self, body: Mapping[str, Any], request_id: str, model: str) -> None:
        super().__init__(body, request_id, model)
        self._envelope["created"] = int(time.time())

    def whole(self, events: Sequence[Event]) -> Whole:
        choices, stats = join_events(events)
        return self._whole(choices, None if stats is None else usage_of(stats))

    def chunk(self, events: Sequence[Event]) -> Chunk | None:
        choices, stats = join_events(events)
        if stats is None:
            return self._chunk(choices, None) if choices else None
        shows_usage = (self._body.get("stream_options") or {}).get("include_usage")
        return self._chunk([], usage_of(stats)) if shows_usage else None

    def scores(self, choice: Choice) -> dict[str, Any]:
        """The fields of a choice that hold log probabilities. Their long lists are iterators."""
        if choice.prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": chain([None], map(ScoredToken.as_json, choice.prompt_logprobs))}

    def with_scores(self, result: results.Result, events: Sequence[Event]) -> dict[str, Any]:
        """The content of a result that was written `without_scores`, with those as iterators.

        As models, log probabilities take ten times the memory of their JSON.
        """
        content = result.model_dump()
        for written, choice in zip(content["choices"], join_events(events)[0], strict=True):
            written |= self.scores(choice)
        return content

    @abstractmethod
    def _whole(self, choices: list[Choice], usage: results.Usage | None) -> Whole: ...

    @abstractmethod
    def _chunk(self, choices: list[Choice], usage: results.Usage | None) -> Chunk: ...

    def _choice_fields(self, choice: Choice) -> dict[str, Any]:
        return {
            "index": choice.index,
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_string,
            **self.scores(choice),
        }


def without_scores(events: Sequence[Event]) -> list[Event]:
    return [
        replace(event, tokens=[]) if isinstance(event, Logprobs | PromptLogprobs) else event
        for event in events
    ]


class ChatWriter(GenerationWriter[results.ChatCompletion, results.ChatCompletionChunk]):
    def __init__(self, body: Mapping[str, Any], request_id: str, model: str) -> None:
        super().__init__(body, request_id, model)
        self._messages = MessageWriter(body)

    def _whole(self, choices: list[Choice], usage: results.Usage | None) -> results.ChatCompletion:
        written = [
            results.ChatChoice(message=self._messages.whole(choice), **self._choice_fields(choice))
            for choice in choices
        ]
        return results.ChatCompletion(choices=written, usage=usage, **self._envelope)

    def _chunk(
        self, choices: list[Choice], usage: results.Usage | None
    ) -> results.ChatCompletionChunk:
        written = [
            results.ChatChunkChoice(
                delta=self._messages.delta(choice), **self._choice_fields(choice)
            )
            for choice in choices
        ]
        return results.ChatCompletionChunk(choices=written, usage=usage, **self._envelope)

    def _choice_fields(self, choice: Choice) -> dict[str, Any]:
        fields = super()._choice_fields(choice)
        if choice.finish_reason == "tool_calls" and self._body.get("functions"):
            fields["finish_reason"] = "function_call"
        return fields

    def scores(self, choice: Choice) -> dict[str, Any]:
        fields = super().scores(choice)
        if self._body.get("logprobs"):
            content = map(ScoredToken.as_json, choice.logprobs)
            fields["logprobs"] = {"content": content, "refusal": None}
        return fields


class CompletionWriter(GenerationWriter[results.Completion, results.Completion]):
    def _whole(self, choices: list[Choice], usage: results.Usage | None) -> results.Completion:
        written = [
            results.CompletionChoice(text=choice.text, **self._choice_fields(choice))
            for choice in choices
        ]
        return results.Completion(choices=written, usage=usage, **self._envelope)

    _chunk = _whole

    def scores(self, choice: Choice) -> dict[str, Any]:
        fields, tokens = super().scores(choice), choice.logprobs
        if self._body.get("logprobs") is not None:
            fields["logprobs"] = {
                "tokens": (token.text for token in tokens),
                "token_logprobs": (token.logprob for token in tokens),
                "top_logprobs": map(_top_logprobs, tokens),
                "text_offset": (token.offset for token in tokens),
            }
        return fields


def _top_logprobs(token: ScoredToken) -> dict[str, float] | None:
    """By text, with the chosen token among them. Of two with one text, the likelier counts."""
    by_text: dict[str, float] = {}
    for one in (*token.alternatives, token):
        if one.logprob is not None:
            by_text.setdefault(one.text, one.logprob)
    return by_text or None


class EmbeddingWriter(Writer[results.Embeddings, None]):
    def whole(self, events: Sequence[Event]) -> results.Embeddings:
        vectors = events[-1]
        assert isinstance(vectors, Vectors)
        if self._body.get("encoding_format") == "base64":
            rows = list(map(_as_base64, vectors.rows))
        else:
            rows = [row.tolist() for row in vectors.rows]  # Other threads run between rows.
        data = [
            results.Embedding.model_construct(index=index, embedding=row)
            for index, row in enumerate(rows)
        ]
        return results.Embeddings(data=data, usage=_input_usage(vectors), **self._envelope)


class RankingWriter(Writer[results.Ranking, None]):
    def whole(self, events: Sequence[Event]) -> results.Ranking:
        scores = events[-1]
        assert isinstance(scores, Scores)
        best_first = np.argsort(-scores.logits[:, 0], kind="stable")[: self._body.get("top_n")]
        ranked = [
            results.RankedDocument(
                index=index,
                relevance_score=float(scores.scores[index, 0]),
                document=self._document(index),
            )
            for index in best_first.tolist()
        ]
        return results.Ranking(results=ranked, usage=_input_usage(scores), **self._envelope)

    def _document(self, index: int) -> results.DocumentText | None:
        if self._body.get("return_documents") is False:
            return None
        given = self._body["documents"][index]
        return results.DocumentText(text=given if isinstance(given, str) else given["text"])


class ClassificationWriter(Writer[results.Classifications, None]):
    def whole(self, events: Sequence[Event]) -> results.Classifications:
        scores = events[-1]
        assert isinstance(scores, Scores)
        data = [
            results.Classification(
                index=index,
                label=scores.labels[best],
                probs=scores.scores[index].tolist(),
                num_classes=len(scores.labels),
            )
            for index, best in enumerate(scores.logits.argmax(axis=1).tolist())
        ]
        return results.Classifications(
            labels=scores.labels, data=data, usage=_input_usage(scores), **self._envelope
        )


class TokensWriter(Writer[results.EncodedTexts, None]):
    def whole(self, events: Sequence[Event]) -> results.EncodedTexts:
        result = events[-1]
        assert isinstance(result, TokenRows)
        data = [self._text(result, index) for index in range(len(result.rows))]
        return results.EncodedTexts(
            labels=result.labels or None, data=data, usage=_input_usage(result), **self._envelope
        )

    def _text(self, result: TokenRows, index: int) -> results.EncodedText:
        rows, tokens = result.rows[index], []
        for token, span, row in zip(result.tokens[index], result.spans[index], rows, strict=True):
            start, end = span or (None, None)
            label = result.labels[row.argmax()] if result.labels else None
            tokens.append(results.EncodedToken(id=token, start=start, end=end, label=label))
        is_encoded = self._body.get("encoding_format") == "base64"
        data = _as_base64(rows) if is_encoded else [row.tolist() for row in rows]
        return results.EncodedText.model_construct(index=index, tokens=tokens, data=data)


def _as_base64(numbers: F32) -> str:
    return base64.b64encode(numbers.astype("<f4").tobytes()).decode()


def _input_usage(result: Vectors | Scores | TokenRows) -> results.InputUsage:
    return results.InputUsage(prompt_tokens=result.prompt_tokens, total_tokens=result.prompt_tokens)
