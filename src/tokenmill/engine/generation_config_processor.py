"""The logits processors of transformers' generation config: bans, biases and forced tokens."""

import math
from collections.abc import Sequence
from copy import copy

from tokenmill.contracts.prompt import Prompt
from tokenmill.contracts.token_rules import TokenRules

Adjustment = tuple[int, float, float]
"""The fields of `contracts.sampling.ADJUSTMENT`."""

# No logit and no allowed temperature outweighs this, and float32 holds it at any of them.
_FORCING_BIAS = 1e9


class GenerationConfigProcessor:
    def __init__(self, rules: TokenRules, prompt: Prompt, max_tokens: int) -> None:
        self._rules = rules
        self._tokens = list(prompt.tokens[prompt.source_length :])
        self._start = len(self._tokens)
        self._last_position = self._start + max_tokens - 1
        source = (
            prompt.attachments[0].encoder_input.tokens if prompt.source_length else prompt.tokens
        )
        self._own_ngrams = _Ngrams(rules.no_repeat_ngram_size, self._tokens)
        self._source_ngrams = _Ngrams(rules.encoder_no_repeat_ngram_size, source)
        self._source_penalties: list[Adjustment] = []
        if rules.encoder_repetition_penalty != 1:
            penalty = 1 / rules.encoder_repetition_penalty
            self._source_penalties = [(token, penalty, 0.0) for token in set(source) if token >= 0]

    def add(self, token: int) -> None:
        self._tokens.append(token)
        self._own_ngrams.add(self._tokens, len(self._tokens))

    def copy(self) -> "GenerationConfigProcessor":
        other = copy(self)
        other._tokens, other._own_ngrams = self._tokens.copy(), self._own_ngrams.copy()
        return other

    @property
    def forces_end(self) -> bool:
        return len(self._tokens) == self._last_position and bool(self._rules.forced_eos_tokens)

    @property
    def forced_tokens(self) -> tuple[int, ...]:
        """If there are any, the next token is one of them."""
        if self.forces_end:
            return self._rules.forced_eos_tokens
        return self._rules.forced_bos_tokens if len(self._tokens) == 1 else ()

    def adjustments(self) -> list[Adjustment]:
        """The next token's adjustments. As in transformers, they precede the repetition penalty."""
        rules, tokens = self._rules, self._tokens
        if forced := self.forced_tokens:
            return [(token, 1.0, _FORCING_BIAS) for token in forced]
        biases = [
            (sequence[-1], 1.0, bias)
            for sequence, bias in rules.sequence_bias.items()
            if _last(tokens, len(sequence) - 1) == sequence[:-1]
        ]
        bans = [(token, 1.0, -math.inf) for token in self._banned() if token >= 0]
        return [*biases, *self._source_penalties, *bans]

    def _banned(self) -> set[int]:
        rules, tokens = self._rules, self._tokens
        banned = {*self._own_ngrams.after(tokens), *self._source_ngrams.after(tokens)}
        if len(tokens) < max(rules.min_length, self._start + rules.min_new_tokens):
            banned.update(rules.end_tokens)
        first_free = max(self._start, 2 if rules.forced_bos_tokens else 0)
        if len(tokens) == first_free:
            banned.update(rules.begin_suppress_tokens)
        return banned


class _Ngrams:
    """The tokens that have followed each run of `size` - 1 tokens. A size of 0 keeps none."""

    def __init__(self, size: int, tokens: Sequence[int]) -> None:
        self._size = size
        self._followers: dict[tuple[int, ...], frozenset[int]] = {}
        for end in range(len(tokens) + 1 if size else 0):
            self.add(tokens, end)

    def add(self, tokens: Sequence[int], end: int) -> None:
        if 0 < self._size <= end:
            run = tuple(tokens[end - self._size : end - 1])
            self._followers[run] = self._followers.get(run, frozenset()) | {tokens[end - 1]}

    def after(self, tokens: Sequence[int]) -> frozenset[int]:
        return self._followers.get(_last(tokens, self._size - 1), frozenset())

    def copy(self) -> "_Ngrams":
        other = copy(self)
        other._followers = self._followers.copy()
        return other


def _last(tokens: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(tokens[-count:]) if count > 0 else ()
