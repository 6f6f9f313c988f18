"""Bounds the time in which a draft model reads a context, which yields no token by itself.

The reply may end before drafts have repaid that time. So it is spent only from a small share of
the steps' time, and from what drafts have saved.
"""

import contextlib
import time
from collections.abc import Iterable

from tokenmill.contracts.errors import StepError
from tokenmill.engine.speculation.drafter import Drafter
from tokenmill.scheduler.sequence import Sequence

MOST_LAG = 32
"""A drafter that lacks up to so many tokens reads them as it makes its guess."""
_SHARE_OF_STEPS = 0.04
_SHARE_OF_SAVINGS = 0.5
# A pass over the drafter's weights is wasted on fewer.
_FEWEST_TOKENS = 16


class CatchUp:
    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._credit_seconds = 0.0
        self._token_seconds: float | None = None

    @property
    def has_credit(self) -> bool:
        return self._credit_seconds > 0

    def earn(self, step_seconds: float, saved_seconds: float) -> None:
        """At most one step's time is kept, so that a later request does not pay for this one."""
        earned = _SHARE_OF_STEPS * step_seconds + _SHARE_OF_SAVINGS * saved_seconds
        self._credit_seconds = min(self._credit_seconds + earned, step_seconds)

    def spend(self, seconds: float) -> None:
        self._credit_seconds -= seconds

    def run(self, sequences: Iterable[Sequence], most_saved_a_token: float) -> None:
        """Spend the credit on the sequence that lags least, of those that could repay it."""
        if not self.has_credit:
            return
        lags = {own: self._drafter.lag(own) for own in sequences if own.block_tables}
        worthwhile = [
            sequence
            for sequence, lag in lags.items()
            if lag > MOST_LAG // 2
            and lag * (self._token_seconds or 0) < _room(sequence) * most_saved_a_token
        ]
        if worthwhile:
            with contextlib.suppress(StepError):  # Without memory for it, only guesses suffer.
                self._read(min(worthwhile, key=lags.__getitem__))

    def _read(self, sequence: Sequence) -> None:
        while self.has_credit:
            affordable = self._credit_seconds / (self._token_seconds or self._credit_seconds)
            start = time.perf_counter()
            tokens = self._drafter.catch_up(sequence, max(_FEWEST_TOKENS, int(affordable)))
            seconds = time.perf_counter() - start
            self.spend(seconds)
            if tokens < _FEWEST_TOKENS:
                return
            self._token_seconds = max(seconds, 1e-9) / tokens


def _room(sequence: Sequence) -> int:
    """How many tokens drafts could still give. The first and the last are never drafted."""
    return sequence.max_length - len(sequence.tokens) - 2
