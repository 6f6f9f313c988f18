"""What one step computes, and its form as a batch."""

from dataclasses import dataclass, field

import numpy as np

from tokenmill.contracts.batch import I32, NO_COPIES, Batch, indices
from tokenmill.scheduler.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Work:
    """The positions from `start` up to `end` of one sequence."""

    sequence: Sequence
    start: int
    end: int
    outputs: range
    """The positions among them whose logits are wanted."""
    draft: list[int] = field(default_factory=list)
    """Guessed tokens from `end` on. Each has logits, and none counts as computed."""


@dataclass
class StepPlan:
    work: list[Work] = field(default_factory=list)
    copies: list[tuple[int, int, int]] = field(default_factory=list)
    spare_rows: int = 0
    """How many draft tokens still fit."""

    @property
    def rows(self) -> int:
        return sum(work.end - work.start + len(work.draft) for work in self.work)

    def batch(self) -> Batch:
        """Its negative tokens count up from the first; the caller adds their features."""
        tokens: list[int] = []
        positions: list[int] = []
        out_rows: list[int] = []
        row_starts = [0]
        for work in self.work:
            tokens += work.sequence.tokens[work.start : work.end]
            first_output = len(tokens) - len(work.outputs)
            tokens += work.draft
            positions += range(work.start, work.end + len(work.draft))
            out_rows += range(first_output, len(tokens))
            row_starts.append(len(tokens))
        if min(tokens) < 0:
            rows = iter(range(len(tokens)))
            tokens = [token if token >= 0 else -1 - next(rows) for token in tokens]
        return Batch(
            tokens=indices(tokens),
            positions=indices(positions),
            row_starts=indices(row_starts),
            past_lens=indices([work.start for work in self.work]),
            page_tables=tuple(map(self._page_table, range(len(self.work[0].sequence.holdings)))),
            out_rows=indices(out_rows),
            copies=np.array(self.copies, np.int32) if self.copies else NO_COPIES,
        )

    def _page_table(self, group: int) -> I32:
        return page_table([work.sequence.holdings[group].pages for work in self.work])


def page_table(rows: list[list[int]]) -> I32:
    table = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for index, pages in enumerate(rows):
        table[index, : len(pages)] = pages
    return table
