"""One generation call: its engine request, and the way from updates to results."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, Generic, TypeVar

from tokenmill.api import limits
from tokenmill.api.loading import LoadedModel
from tokenmill.api.metrics import usage_of
from tokenmill.api.options import CommonOptions
from tokenmill.api.results import ChatTokenLogprob, TopLogprob, Usage
from tokenmill.contracts.errors import BadRequestError, ContextLengthError
from tokenmill.contracts.reply_form import ReplyForm
from tokenmill.contracts.request import (
    CallDelta,
    Delta,
    Request,
    SamplingParams,
    TokenLogprob,
    Update,
)

Whole = TypeVar("Whole")
Chunk = TypeVar("Chunk")

# JSON cannot hold minus infinity; this is OpenAI's stand-in.
_LOWEST_LOGPROB = -9999.0


class Call(ABC, Generic[Whole, Chunk]):
    """Creating one checks the options and tokenizes, so whatever is wrong is raised at once."""

    request: Request

    def __init__(self, model: LoadedModel, options: CommonOptions, stream: bool) -> None:
        if options.get("stream_options") and not stream:
            raise BadRequestError("stream_options needs stream to be true.", "stream_options")
        self.model = model
        self.streams = stream
        self._options = options
        self._created = int(time.time())
        self._streams_usage = (options.get("stream_options") or {}).get("include_usage")

    def chunks(self, update: Update) -> list[Chunk]:
        if update.error is not None:
            raise update.error
        chunks = [self._chunk([delta], None) for delta in update.deltas if _has_news(delta)]
        if update.stats is not None and self._streams_usage:
            chunks.append(self._chunk([], usage_of(update.stats)))
        return chunks

    def whole(self, updates: Iterable[Update]) -> Whole:
        """The joined deltas, so that a reply is the same streamed or not."""
        pieces: dict[int, list[Delta]] = {}
        usage = None
        for update in updates:
            if update.error is not None:
                raise update.error
            for delta in update.deltas:
                pieces.setdefault(delta.index, []).append(delta)
            if update.stats is not None:
                usage = usage_of(update.stats)
        return self._whole([_join(pieces[index]) for index in sorted(pieces)], usage)

    @abstractmethod
    def _chunk(self, deltas: Sequence[Delta], usage: Usage | None) -> Chunk: ...

    @abstractmethod
    def _whole(self, deltas: Sequence[Delta], usage: Usage | None) -> Whole: ...

    def _check_prompts(
        self, param: str, prompts: Sequence[Sequence[int]], sampling: SamplingParams
    ) -> None:
        window = self.model.context_window
        for prompt in prompts:
            if not prompt:
                raise BadRequestError(f"{param}: the prompt has no tokens.", param)
            if len(prompt) + (sampling.max_tokens != 0) > window:
                raise ContextLengthError(len(prompt), window, param)
            self.model.sampling.check_tokens(prompt, param)

    def _make_request(
        self,
        id_prefix: str,
        prompts: Sequence[Sequence[int]],
        sampling: SamplingParams,
        form: ReplyForm,
    ) -> Request:
        return Request(
            id=self._options.get("request_id") or f"{id_prefix}-{uuid.uuid4().hex}",
            prompts=prompts,
            sampling=sampling,
            form=form,
            n=self._options.get("n") or 1,
            cache_salt=self._options.get("cache_salt") or "",
        )

    def _envelope(self, usage: Usage | None) -> dict[str, Any]:
        name = self._options.get("model") or self.model.name
        return {"id": self.request.id, "created": self._created, "model": name, "usage": usage}

    def _choice_fields(self, delta: Delta) -> dict[str, Any]:
        fields: dict[str, Any] = {"index": delta.index, "finish_reason": delta.finish_reason}
        wanted = self._options.get("prompt_logprobs")
        if wanted is not None and delta.prompt_logprobs is not None:
            scored = [self._token_logprob(entry, wanted) for entry in delta.prompt_logprobs]
            fields["prompt_logprobs"] = [None, *scored]
        return fields

    def _token_logprob(self, entry: TokenLogprob, most: int | None = None) -> ChatTokenLogprob:
        def fields(token: int, logprob: float) -> dict[str, Any]:
            content = self.model.tokenizer.token_bytes(token)
            text = content.decode(errors="backslashreplace")
            return {"token": text, "logprob": max(logprob, _LOWEST_LOGPROB), "bytes": list(content)}

        alternatives = [TopLogprob(**fields(*other)) for other in entry.alternatives[:most]]
        return ChatTokenLogprob(**fields(entry.token, entry.logprob), top_logprobs=alternatives)


def check_text_size(characters: int, param: str) -> None:
    if characters > limits.MAX_PROMPT_CHARACTERS:
        raise BadRequestError(
            f"{param} has {characters} characters; the limit is {limits.MAX_PROMPT_CHARACTERS}.",
            param,
        )


def _has_news(delta: Delta) -> bool:
    parts = (delta.text, delta.reasoning, delta.calls, delta.logprobs, delta.finish_reason)
    return any(parts) or delta.prompt_logprobs is not None


def _join(deltas: Sequence[Delta]) -> Delta:
    return Delta(
        index=deltas[0].index,
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        calls=_join_calls(call for delta in deltas for call in delta.calls),
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        prompt_logprobs=deltas[0].prompt_logprobs,
        finish_reason=deltas[-1].finish_reason,
    )


def _join_calls(pieces: Iterable[CallDelta]) -> list[CallDelta]:
    calls = []
    for index, group in groupby(pieces, lambda piece: piece.index):
        own = list(group)
        calls.append(CallDelta(index, own[0].name, "".join(piece.arguments for piece in own)))
    return calls
