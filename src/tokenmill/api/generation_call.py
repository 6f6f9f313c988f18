"""What chat and plain completions share."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from tokenmill.api.call import Call, Chunk, Whole
from tokenmill.api.loading import LoadedModel
from tokenmill.api.metrics import usage_of
from tokenmill.api.options import CommonOptions
from tokenmill.api.question import Question
from tokenmill.api.results import ChatTokenLogprob, TopLogprob, Usage
from tokenmill.contracts.batch import indices
from tokenmill.contracts.errors import BadRequestError, ContextLengthError
from tokenmill.contracts.prompt import Passage, Prompt, source_prompt
from tokenmill.contracts.reply_form import ReplyForm
from tokenmill.contracts.request import (
    CallDelta,
    Delta,
    EncodeRequest,
    Request,
    SamplingParams,
    TokenLogprob,
    Update,
)

# JSON cannot hold minus infinity; this is OpenAI's stand-in.
_LOWEST_LOGPROB = -9999.0


class GenerationCall(Call[Whole, Chunk]):
    sampling: SamplingParams

    def __init__(self, model: LoadedModel, options: CommonOptions, stream: bool) -> None:
        if options.get("stream_options") and not stream:
            raise BadRequestError("stream_options needs stream to be true.", "stream_options")
        super().__init__(model, stream)
        self.n = options.get("n") or 1
        self._question: Question | None = None
        self._options = options
        self._created = int(time.time())
        self._streams_usage = (options.get("stream_options") or {}).get("include_usage")

    def chunks(self, update: Update) -> list[Chunk]:
        update = self._checked(update)
        chunks = [self._chunk([delta], None) for delta in update.deltas if _has_news(delta)]
        if update.stats is not None and self._streams_usage:
            chunks.append(self._chunk([], usage_of(update.stats)))
        return chunks

    def whole(self, updates: Iterable[Update]) -> Whole:
        """The joined deltas, so that a reply is the same streamed or not."""
        pieces: dict[int, list[Delta]] = {}
        usage = None
        for update in map(self._checked, updates):
            for delta in update.deltas:
                pieces.setdefault(delta.index, []).append(delta)
            if update.stats is not None:
                usage = usage_of(update.stats)
        return self._whole([_join(pieces[index]) for index in sorted(pieces)], usage)

    @abstractmethod
    def _chunk(self, deltas: Sequence[Delta], usage: Usage | None) -> Chunk: ...

    @abstractmethod
    def _whole(self, deltas: Sequence[Delta], usage: Usage | None) -> Whole: ...

    def _prompt_of(self, tokens: Sequence[int], param: str) -> Prompt:
        """For an encoder-decoder model, the tokens are the source."""
        self.model.sampling.check_tokens(tokens, param)
        if (source := self.model.plan.source) is None or not tokens:
            return Prompt(tokens)
        passage = Passage("encoder", tokens, range(len(tokens)))
        return source_prompt(passage, indices(tokens).tobytes(), source.start_tokens)

    def _check_prompts(self, param: str, prompts: Sequence[Prompt]) -> None:
        window = self.model.context_window
        for prompt in prompts:
            if not prompt.tokens:
                raise BadRequestError(f"{param}: the prompt has no tokens.", param)
            if prompt.source_length > window:
                raise ContextLengthError(prompt.source_length, window, param, remedy="Shorten it.")
            own_length = len(prompt.tokens) - prompt.source_length
            if own_length + (self.sampling.max_tokens != 0) > window:
                raise ContextLengthError(own_length, window, param)
            if prompt.attachments and self.sampling.prompt_top_logprobs is not None:
                raise BadRequestError(
                    "A prompt that goes through an encoder has no log probabilities.",
                    "prompt_logprobs",
                )

    def _set_request(self, id_prefix: str, prompts: Sequence[Prompt], form: ReplyForm) -> None:
        self.request = Request(
            id=self._request_id(id_prefix),
            prompts=prompts,
            sampling=self.sampling,
            form=form,
            n=self.n,
            cache_salt=self._options.get("cache_salt") or "",
            adapter=self.model.adapter_of(self._options.get("model")),
        )

    def _ask(self, id_prefix: str, context: str, question: str, param: str) -> None:
        self._question = Question(self.model, self._options, context, question, param)
        self.request = EncodeRequest(self._request_id(id_prefix), self._question.passages)

    def _request_id(self, prefix: str) -> str:
        return self._options.get("request_id") or f"{prefix}-{uuid.uuid4().hex}"

    def _checked(self, update: Update) -> Update:
        if update.error is not None:
            raise update.error
        return update if self._question is None else self._question.answered(update)

    def _envelope(self, usage: Usage | None) -> dict[str, Any]:
        name = self._options.get("model") or self.model.name
        return {"id": self.request.id, "created": self._created, "model": name, "usage": usage}

    def _choice_fields(self, delta: Delta) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "index": delta.index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_string,
        }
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
        stop_string=deltas[-1].stop_string,
    )


def _join_calls(pieces: Iterable[CallDelta]) -> list[CallDelta]:
    calls = []
    for index, group in groupby(pieces, lambda piece: piece.index):
        own = list(group)
        calls.append(CallDelta(index, own[0].name, "".join(piece.arguments for piece in own)))
    return calls
