"""A drafting model's cache, which borrows the target's page numbers.

So it needs no scheduler: a prefix that the target shares is shared here too. It lags behind the
target while drafting does not pay, and knows from a ledger what its own pages hold.
"""

from collections.abc import Sequence as Items
from dataclasses import dataclass
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np

from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import PAGE_TOKENS, Batch, indices, pages_for
from tokenmill.scheduler.prefix_index import Tokens, common_length
from tokenmill.scheduler.scheduler import SchedulerLimits
from tokenmill.scheduler.sequence import Holding, Sequence
from tokenmill.scheduler.step_plan import Work, page_table

# Bounds the pause that catching up with a prompt adds to a step.
_CATCH_UP_ROWS = 96


def lending_group(limits: SchedulerLimits) -> int:
    """The state group whose pages reach furthest back."""
    windows = [group.state.window or np.inf for group in limits.groups]
    return windows.index(max(windows))


def shadow_capacity(limits: SchedulerLimits, groups: int) -> Capacity:
    rows = _CATCH_UP_ROWS + limits.sequences
    pages = limits.groups[lending_group(limits)].pages
    return Capacity(rows, limits.sequences, (pages,) * groups, limits.capacity.rows + rows)


@dataclass(frozen=True)
class Run:
    """Tokens that the drafting model must compute for one work."""

    work: Work
    start: int
    tokens: list[int]
    pages: list[int]
    """Without those that a window has passed."""
    past: int
    """The place of the first token within those pages."""

    @property
    def gives_guess(self) -> bool:
        return self.start + len(self.tokens) == self.work.end + len(self.work.draft)


class ShadowCache:
    def __init__(self, limits: SchedulerLimits, groups: int, first_place: int = 0) -> None:
        """The model computes nothing before `first_place`, and does not attend there."""
        self._lender = lending_group(limits)
        self._groups = groups
        self._first_place = first_place
        self._ledger: dict[int, tuple[bytes, Tokens]] = {}
        self._whole_pages: WeakKeyDictionary[Sequence, tuple[Holding, int]] = WeakKeyDictionary()

    def runs(self, works: Items[Work]) -> list[Run]:
        """The caller must compute them: the ledger counts on it."""
        runs, spare = [], _CATCH_UP_ROWS
        for work in works:
            holding = work.sequence.holdings[self._lender]
            if work.draft:
                start, tokens = work.end + len(work.draft) - 1, work.draft[-1:]
                if start // PAGE_TOKENS >= pages_for(work.end):
                    self._ledger.pop(holding.pages[start // PAGE_TOKENS], None)
            else:
                start = max(self._first_place, self._first_missing(work.sequence, holding))
                end = min(work.end, start + 1 + spare)
                if start < holding.gone.start * PAGE_TOKENS:
                    end = min(end, holding.gone.start * PAGE_TOKENS)
                tokens = work.sequence.tokens[start:end]
                spare -= len(tokens) - 1
                for index in range(start // PAGE_TOKENS, pages_for(end)):
                    self._ledger[holding.pages[index]] = work.sequence.page_content(index, end)
            skipped = len(holding.gone) if start >= holding.gone.stop * PAGE_TOKENS else 0
            runs.append(Run(work, start, tokens, holding.held(), start - skipped * PAGE_TOKENS))
        return runs

    def batch(self, runs: Items[Run], tokens: list[int]) -> Batch:
        """It has an output row for the last token of each run."""
        row_starts = indices([0, *accumulate(len(run.tokens) for run in runs)])
        past_lens = indices([run.past for run in runs])
        return Batch(
            tokens=indices(tokens),
            positions=indices([run.start + i for run in runs for i in range(len(run.tokens))]),
            row_starts=row_starts,
            past_lens=past_lens,
            page_tables=(page_table([run.pages for run in runs]),) * self._groups,
            out_rows=row_starts[1:] - 1,
            source_lens=np.minimum(past_lens, np.int32(self._first_place)),
        )

    def _first_missing(self, sequence: Sequence, holding: Holding) -> int:
        """At most the last token, which is always computed for its logits."""
        known, index = self._whole_pages.get(sequence, (holding, 0))
        index = index if known is holding else 0
        last = len(sequence.tokens) - 1
        while True:
            if index in holding.gone:
                index = holding.gone.stop
            parent, wanted = sequence.page_content(index, last)
            held_parent, held = self._ledger.get(holding.pages[index], (b"", ()))
            length = common_length(held, wanted) if held_parent == parent else 0
            if length < PAGE_TOKENS:
                self._whole_pages[sequence] = holding, index
                return index * PAGE_TOKENS + length
            index += 1
