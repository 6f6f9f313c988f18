"""Shares a step's prefill among the running sequences, so that short work passes long work."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.scheduler.request_queue import Place, size_class
from tokenmill.scheduler.sequence import Sequence

# Logits are a vocabulary wide, so a step gives only so many beyond one for each sequence.
EXTRA_OUT_ROWS = 32
# The oldest prompt gets this share of every step, whatever passes it.
_OLDEST_SHARE = 1 / 8

Pace = Callable[[Sequence], int]
"""How many of a sequence's next tokens would take up all of a step's time for prefill."""


@dataclass
class _Prefill:
    sequence: Sequence
    wanted: int
    """The tokens that it could compute now."""
    whole_step: int
    rank: tuple[int, int, int]
    """Its priority, size class and arrival."""


class StepBudget:
    """A token's time depends on its context, so the budget is a share of the step's time."""

    def __init__(
        self, chunk_tokens: int, pace: Pace | None, span_tokens: int = 0, slices_spans: bool = False
    ) -> None:
        """`span_tokens` is the most that a span has."""
        self.long_spans: dict[Sequence, int] = {}
        """With `slices_spans`, where each span ends that would take more than a step's time."""
        self._slices_spans = slices_spans
        self._rows_for_span = max(0, span_tokens - chunk_tokens)
        self._has_overrun = False
        self._chunk_tokens = chunk_tokens
        self._pace = pace
        self._prefills: list[_Prefill] = []
        self._rows = chunk_tokens
        self._extra_out_rows = EXTRA_OUT_ROWS
        self._time = 1.0

    @property
    def spare_rows(self) -> int:
        """How many draft tokens fit beside the chunks."""
        is_spent = self._has_overrun or any(
            self._affordable(prefill) < 1 for prefill in self._prefills
        )
        return 0 if is_spent else min(self._rows, self._extra_out_rows)

    def add(self, sequence: Sequence) -> None:
        """Enter a sequence that is more than one token behind."""
        start, end = sequence.computed, len(sequence.tokens)
        if sequence.barrier is not None:
            end = min(end, sequence.barrier)
        if start < sequence.source_length:
            end = min(end, sequence.source_length)
        if sequence.spans:
            end = min(end, sequence.span_at(end).start)
        if end <= start or sequence.is_in_slices:
            return
        whole_step = self._chunk_tokens
        if self._pace is not None:
            whole_step = min(whole_step, self._pace(sequence))
        if self._slices_spans and (stop := sequence.span_at(start).stop) - start > whole_step:
            self.long_spans[sequence] = stop
            return
        request = sequence.request
        rank = request.priority, size_class(sequence.pending), request.arrival
        self._prefills.append(_Prefill(sequence, end - start, whole_step, rank))

    def remove(self, sequence: Sequence) -> None:
        self._prefills = [own for own in self._prefills if own.sequence is not sequence]
        self.long_spans.pop(sequence, None)

    def has_turn(self, place: Place) -> bool:
        """Whether a waiting request would get tokens in this step. If not, it needs no pages."""
        if place.is_overdue and all(own.rank[2] > place.arrival for own in self._prefills):
            return True
        rank = place.priority, place.size, place.arrival
        return sum(own.wanted / own.whole_step for own in self._prefills if own.rank <= rank) < 1

    def divide(self) -> dict[Sequence, int]:
        """The tokens of each sequence that gets any: by priority, and then the shortest first."""
        if not self._prefills:
            return {}
        self._prefills.sort(key=lambda own: own.rank)
        oldest = min(self._prefills, key=lambda own: own.rank[2])
        chunks = {own.sequence: 0 for own in self._prefills}
        self._give(oldest, max(1, int(_OLDEST_SHARE * oldest.whole_step)), chunks)
        ending: list[_Prefill] = []
        for prefill in self._prefills:
            sequence = prefill.sequence
            # A prompt that ends in this step gets its first token only when the step ends. So the
            # work that it has overtaken must not make the step longer.
            if any(_has_passed(other, prefill) for other in ending):
                continue
            self._give(prefill, self._affordable(prefill), chunks)
            if chunks[sequence] == sequence.pending and not sequence.caught_up_once:
                ending.append(prefill)
        return {sequence: tokens for sequence, tokens in chunks.items() if tokens}

    def _affordable(self, prefill: _Prefill) -> int:
        return min(self._rows, round(self._time * prefill.whole_step))

    def _give(self, prefill: _Prefill, most: int, chunks: dict[Sequence, int]) -> None:
        sequence, given = prefill.sequence, chunks[prefill.sequence]
        start = sequence.computed + given
        # A sequence's first output row is free, and each further one is an extra.
        paid_from = max(start, max(sequence.computed, sequence.wants_logits_from) + 1)
        tokens = min(most, prefill.wanted - given, paid_from - start + self._extra_out_rows)
        if tokens > 0 and sequence.spans:
            tokens = self._outside_spans(sequence, start, tokens)
        if tokens > 0:
            chunks[sequence] += tokens
            self._rows -= tokens
            self._time -= tokens / prefill.whole_step
            self._extra_out_rows -= max(0, start + tokens - paid_from)

    def _outside_spans(self, sequence: Sequence, start: int, tokens: int) -> int:
        """Shorten a chunk that would end inside a span. One chunk a step may be lengthened."""
        span = sequence.span_at(start + tokens)
        if span.start > start:
            return span.start - start
        fits = span.stop - start <= self._rows + self._rows_for_span
        if not fits or self._has_overrun or start > sequence.computed:
            return 0
        self._has_overrun = True
        return span.stop - start


def _has_passed(first: _Prefill, second: _Prefill) -> bool:
    """Whether `second`, which ranks later, is less urgent, or is older and needs further steps."""
    is_older = second.rank[2] < first.rank[2]
    return second.rank[0] > first.rank[0] or (is_older and second.wanted > second.whole_step)
