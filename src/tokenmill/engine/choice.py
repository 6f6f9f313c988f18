"""One choice of a request: how its rows are sampled, and what becomes of their tokens."""

from collections.abc import Sequence as Items
from functools import cached_property

from tokenmill.contracts.errors import GenerationError
from tokenmill.contracts.request import Delta, FinishReason, Request, TokenLogprob
from tokenmill.contracts.sampling import INVALID_LOGITS, NOTHING_ALLOWED, Records
from tokenmill.engine.adjustments import Adjustments
from tokenmill.scheduler.sequence import Sequence
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.stop_strings import StopStrings
from tokenmill.text.tokenizer import Tokenizer

Rule = tuple[int, int, int, float, float, float, int, int, int]
"""The fields of `contracts.sampling.RULE`."""
ScoredRow = Items[tuple[int, float]]

_SEED_STRIDE = 0xD1B54A32D192ED03
_SAMPLING_FAULTS = {
    INVALID_LOGITS: "The model produced NaN or infinite logits for this request. "
    "Its weights may be damaged.",
    NOTHING_ALLOWED: "The request's settings rule out every token.",
}


class Choice:
    def __init__(
        self, request: Request, index: int, sequence: Sequence, tokenizer: Tokenizer, window: int
    ) -> None:
        params = self._params = request.sampling
        self.request_id = request.id
        self.index = index
        self.sequence = sequence
        self.prompt_length = len(sequence.tokens)
        self.generated = 0
        self.prompt_logprobs: list[TokenLogprob] = []
        """Filled by the first choice of a prompt, and shared with the others."""

        room = window - self.prompt_length
        self._max_tokens = room if params.max_tokens is None else min(room, params.max_tokens)
        self._seed = (params.seed + index % request.n * _SEED_STRIDE) % 2**64
        self._detokenizer = Detokenizer(tokenizer, request.continues_prompt)
        self._stops = StopStrings(params.stop)

    @cached_property
    def _adjustments(self) -> Adjustments:
        return Adjustments(self._params, self.sequence.tokens[: self.prompt_length])

    def rule(self, position: int) -> tuple[Rule, Records | None]:
        """How to treat the logits at `position`: score the prompt's next token, or choose one."""
        params = self._params
        if position + 1 < self.prompt_length:
            given = self.sequence.tokens[position + 1]
            return (0, position, given, 0, 1, 0, 0, params.prompt_top_logprobs or 0, 0), None
        too_early = self.generated < params.min_tokens
        adjustments = self._adjustments.records(params.stop_tokens if too_early else ())
        top_logprobs = -1 if params.top_logprobs is None else params.top_logprobs
        filters = (params.temperature, params.top_p, params.min_p, params.top_k)
        rule = (self._seed, position, -1, *filters, top_logprobs, len(adjustments))
        return rule, adjustments if len(adjustments) else None

    def accept(self, position: int, row: ScoredRow) -> Delta | None:
        """Take the sampler's result for `position`. Returns news, unless it was a prompt token."""
        params = self._params
        token = row[0][0]
        if token < 0:
            raise GenerationError(_SAMPLING_FAULTS[token])
        if position + 1 < self.prompt_length:
            self.prompt_logprobs.append(_logprob(row, params.prompt_top_logprobs or 0))
            return None

        delta = Delta(self.index)
        if self.generated == 0 and params.prompt_top_logprobs is not None:
            delta.prompt_logprobs = self.prompt_logprobs
        if self._max_tokens == 0:
            return self.finish("length", delta)
        self.generated += 1
        if token in params.stop_tokens:
            return self.finish("stop", delta)

        self.sequence.tokens.append(token)
        self._adjustments.count(token)
        if params.top_logprobs is not None:
            delta.logprobs.append(_logprob(row, params.top_logprobs))
        self._add_text(delta, self._detokenizer.add(token))
        if delta.finish_reason is None and self.generated >= self._max_tokens:
            self.finish("length", delta)
        return delta

    def finish(self, reason: FinishReason, delta: Delta) -> Delta:
        """End the choice, and release the text that was held back."""
        self._add_text(delta, self._detokenizer.finish())
        delta.text += self._stops.finish()
        delta.finish_reason = delta.finish_reason or reason
        return delta

    def _add_text(self, delta: Delta, text: str) -> None:
        if self.generated <= self._params.min_tokens:
            delta.text += text
            return
        delta.text += self._stops.add(text)
        if self._stops.matched is not None:
            delta.finish_reason = "stop"


def _logprob(row: ScoredRow, alternatives: int) -> TokenLogprob:
    return TokenLogprob(*row[0], row[1 : 1 + alternatives])
