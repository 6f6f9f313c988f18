"""What one step computes, and its form as a batch."""

from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from tokenmill.contracts.batch import I32, NO_COPIES, PAGE_TOKENS, Batch, indices
from tokenmill.scheduler.draft_tree import DraftNode
from tokenmill.scheduler.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Work:
    """The positions from `start` up to `end` of one sequence."""

    sequence: Sequence
    start: int
    end: int
    outputs: range
    """The positions among them whose logits are wanted."""
    draft: list[DraftNode] = field(default_factory=list)
    """Guessed tokens from `end` on. Each has logits, and none counts as computed.

    They are in the order of their rows: branch by branch, with parents before their children.
    """

    @property
    def rows(self) -> int:
        return self.end - self.start + len(self.draft)

    @property
    def forks(self) -> list[DraftNode]:
        """The first node of each branch but the root's."""
        return [node for node in self.draft if node.is_fork]


@dataclass
class StepPlan:
    work: list[Work] = field(default_factory=list)
    copies: list[tuple[int, int, int]] = field(default_factory=list)
    spare_rows: int = 0
    """How many draft tokens still fit."""

    @property
    def rows(self) -> int:
        return sum(work.rows for work in self.work)

    def batch(self) -> Batch:
        """Each work is a sequence, followed by one for each further branch of its draft.

        Its negative tokens count up from the first; the caller adds their features.
        """
        tokens: list[int] = []
        positions: list[int] = []
        out_rows: list[int] = []
        row_starts: list[int] = []
        tables: list[list[list[int]]] = []
        for work in self.work:
            row_starts.append(len(tokens))
            tables.append([holding.pages for holding in work.sequence.holdings])
            tokens += work.sequence.tokens[work.start : work.end]
            positions += range(work.start, work.end)
            out_rows += range(len(tokens) - len(work.outputs), len(tokens) + len(work.draft))
            for node in work.draft:
                if node.is_fork:
                    row_starts.append(len(tokens))
                    tables.append(node.branch.pages)
                tokens.append(node.token)
                positions.append(node.position)
        if min(tokens) < 0:
            rows = iter(range(len(tokens)))
            tokens = [token if token >= 0 else -1 - next(rows) for token in tokens]
        has_forks = len(row_starts) > len(self.work)
        copies = self.copies + self._fork_copies() if has_forks else self.copies
        return Batch(
            tokens=indices(tokens),
            positions=indices(positions),
            row_starts=indices([*row_starts, len(tokens)]),
            past_lens=indices([positions[row] for row in row_starts]),
            page_tables=tuple(map(page_table, zip(*tables, strict=True))),
            out_rows=indices(out_rows),
            copies=np.array(copies, np.int32) if copies else NO_COPIES,
            extra_pages=self._extra_pages() if has_forks else None,
        )

    def _fork_copies(self) -> list[tuple[int, int, int]]:
        """A branch's first private page needs the tokens in it that earlier steps computed."""
        copies = []
        for work in self.work:
            index, computed = divmod(work.start, PAGE_TOKENS)
            for fork in work.forks:
                if computed and fork.position // PAGE_TOKENS == index:
                    copies += [
                        (group, holding.pages[index], fork.branch.pages[group][index])
                        for group, holding in enumerate(work.sequence.holdings)
                    ]
        return copies

    def _extra_pages(self) -> I32:
        """A branch's first private page also needs the tokens in it that this step computes."""
        groups = len(self.work[0].sequence.holdings)
        extra = np.full((groups, self.rows, max(len(w.forks) for w in self.work)), -1, np.int32)
        end = 0
        for work in self.work:
            end += work.rows
            root_row = end - len(work.draft) - 1
            rows = {node: row for row, node in enumerate(work.draft, root_row + 1)}
            for column, fork in enumerate(work.forks):
                index, earlier = divmod(fork.position, PAGE_TOKENS)
                pages = [table[index] for table in fork.branch.pages]
                for ancestor in islice(fork.ancestors(), earlier):
                    extra[:, rows.get(ancestor, root_row), column] = pages
        return extra


def page_table(rows: Items[list[int]]) -> I32:
    table = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for index, pages in enumerate(rows):
        table[index, : len(pages)] = pages
    return table
