"""What one step computes, and its form as a batch."""

from dataclasses import dataclass, field

import numpy as np

from tokenmill.contracts.batch import Batch
from tokenmill.scheduler.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Work:
    """The positions from `start` up to `end` of one sequence."""

    sequence: Sequence
    start: int
    end: int
    outputs: range
    """The positions among them whose logits are wanted."""


@dataclass
class StepPlan:
    work: list[Work] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)

    def batch(self, state_groups: int) -> Batch:
        tokens: list[int] = []
        positions: list[int] = []
        out_rows: list[int] = []
        row_starts = [0]
        columns = max(len(work.sequence.pages) for work in self.work)
        table = np.zeros((len(self.work), columns), np.int32)
        for index, work in enumerate(self.work):
            tokens += work.sequence.tokens[work.start : work.end]
            positions += range(work.start, work.end)
            out_rows += range(len(tokens) - len(work.outputs), len(tokens))
            row_starts.append(len(tokens))
            table[index, : len(work.sequence.pages)] = work.sequence.pages
        copies = [(group, *copy) for group in range(state_groups) for copy in self.copies]
        return Batch(
            tokens=np.array(tokens, np.int32),
            positions=np.array(positions, np.int32),
            row_starts=np.array(row_starts, np.int32),
            past_lens=np.array([work.start for work in self.work], np.int32),
            page_tables=(table,) * state_groups,
            out_rows=np.array(out_rows, np.int32),
            copies=np.array(copies, np.int32).reshape(-1, 3),
        )
