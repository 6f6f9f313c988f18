"""What one step computes, and its form as a batch."""

from collections.abc import Sequence as Items
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from tokenmill.contracts.batch import NO_COPIES, Batch
from tokenmill.ir.arrays import I32, indices
from tokenmill.ir.state import PAGE_TOKENS
from tokenmill.scheduler.batch_tables import BatchTable
from tokenmill.scheduler.draft_tree import DraftNode
from tokenmill.scheduler.sequence import BlockTable, Sequence


@dataclass(eq=False, slots=True)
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
    token_source: int | None = None
    """Makes this a chained row, whose one token is what this output row of the step before samples.

    Like a draft, it counts as computed only once the sequence is known to go on with that token.
    """

    @property
    def rows(self) -> int:
        return self.end - self.start + len(self.draft)

    @property
    def forks(self) -> list[DraftNode]:
        """The first node of each branch but the root's."""
        return [node for node in self.draft if node.is_fork]


class Snapshot(NamedTuple):
    """A page that gets a sequence's recurrent state after `length` tokens, for the prefix cache."""

    sequence: Sequence
    length: int
    group: int
    page: int


@dataclass
class StepPlan:
    work: list[Work] = field(default_factory=list)
    copies: list[tuple[int, int, int]] = field(default_factory=list)
    spare_rows: int = 0
    """How many draft tokens still fit."""
    snapshots: list[Snapshot] = field(default_factory=list)
    long_spans: list[Work] = field(default_factory=list)
    """Spans that would outlast a step, and are not in this one.

    The caller computes each between steps, a few layers at a time, and then commits it as a plan.
    It must give one up if its sequence loses its block tables.
    """

    @property
    def rows(self) -> int:
        return sum([work.end - work.start + len(work.draft) for work in self.work])

    def batch(self, reused: Items[BatchTable] | None = None) -> Batch:
        """The plan as arrays. Each work is a sequence, and so is each further branch of its draft.

        Placeholder tokens are numbered from -1 down, and the caller adds their features. With a
        `reused` table for each state group, the batch is valid only until the next one is made.
        """
        tokens: list[int] = []
        positions: list[int] = []
        out_rows: list[int] = []
        row_starts: list[int] = []
        token_sources: list[tuple[int, int]] = []
        tables: list[list[BlockTable]] = []
        has_drafts = False
        for work in self.work:
            sequence, start, row = work.sequence, work.start, len(tokens)
            row_starts.append(row)
            tables.append(sequence.block_tables)
            if work.token_source is not None:
                token_sources.append((row, work.token_source))
                tokens.append(0)
                positions.append(start)
                out_rows.append(row)
            elif work.end - start == 1 and work.outputs:  # The usual case, without slices.
                tokens.append(sequence.tokens[start])
                positions.append(start)
                out_rows.append(row)
            else:
                tokens += sequence.tokens[start : work.end]
                positions += range(start, work.end)
                out_rows += range(len(tokens) - len(work.outputs), len(tokens))
            for node in work.draft:
                has_drafts = True
                if node.is_fork:
                    row_starts.append(len(tokens))
                    tables.append(node.branch.tables)
                out_rows.append(len(tokens))
                tokens.append(node.token)
                positions.append(node.position)
        if reused is None:
            reused = [BatchTable() for _ in tables[0]]
        if min(tokens) < 0:
            rows = iter(range(len(tokens)))
            tokens = [token if token >= 0 else -1 - next(rows) for token in tokens]
        has_forks = len(row_starts) > len(self.work)
        copies = self.copies + self._fork_copies() if has_forks else self.copies
        batch = Batch(
            tokens=indices(tokens),
            positions=indices(positions),
            row_starts=indices([*row_starts, len(tokens)]),
            past_lens=indices([positions[row] for row in row_starts]),
            block_tables=tuple(
                own.fill([row[group] for row in tables]) for group, own in enumerate(reused)
            ),
            out_rows=indices(out_rows),
            copies=np.array(copies, np.int32) if copies else NO_COPIES,
            extra_pages=self._extra_pages() if has_forks else None,
            token_sources=np.array(token_sources, np.int32) if token_sources else None,
        )
        may_go_back = self.snapshots or token_sources or has_drafts
        if may_go_back and any(table.is_recurrent for table in tables[0]):
            return self._with_recurrent_pages(batch)
        return batch

    def _with_recurrent_pages(self, batch: Batch) -> Batch:
        """Name the pages that let recurrent state go back: snapshots, and unconfirmed tokens'.

        A sequence's own page always ends up with the state after its last known token.
        """
        groups = zip(batch.block_tables, self.work[0].sequence.block_tables, strict=True)
        tables = tuple(table.copy() if own.is_recurrent else table for table, own in groups)
        reads = np.full((len(tables), len(self.work)), -1, np.int32)
        writes: list[tuple[int, int, int]] = []
        row_offsets: dict[Sequence, int] = {}
        for number, work in enumerate(self.work):
            offset = row_offsets[work.sequence] = int(batch.row_starts[number]) - work.start
            unconfirmed = len(work.draft) if work.token_source is None else 1
            for group, table in enumerate(work.sequence.block_tables):
                if not (table.is_recurrent and unconfirmed):
                    continue
                *earlier, last = *table.pages, *table.scratch[:unconfirmed]
                reads[group, number], tables[group][number, 0] = table.pages[0], last
                if work.draft:
                    rows = enumerate(earlier, offset + work.end - 1)
                    writes += [(group, row, page) for row, page in rows]
        for sequence, length, group, page in self.snapshots:
            writes.append((group, row_offsets[sequence] + length - 1, page))
        writes.sort(key=lambda write: write[1])
        return replace(
            batch,
            block_tables=tables,
            state_reads=reads if (reads >= 0).any() else None,
            state_writes=np.array(writes, np.int32) if writes else None,
        )

    def _fork_copies(self) -> list[tuple[int, int, int]]:
        """A branch's first private page needs the tokens in it that earlier steps computed."""
        copies = []
        for work in self.work:
            index, computed = divmod(work.start, PAGE_TOKENS)
            for fork in work.forks:
                if computed and fork.position // PAGE_TOKENS == index:
                    copies += [
                        (group, table.pages[index], fork.branch.tables[group].pages[index])
                        for group, table in enumerate(work.sequence.block_tables)
                    ]
        return copies

    def _extra_pages(self) -> I32:
        """A branch's first private page also needs the tokens in it that this step computes."""
        groups = len(self.work[0].sequence.block_tables)
        extra = np.full((groups, self.rows, max(len(w.forks) for w in self.work)), -1, np.int32)
        end = 0
        for work in self.work:
            end += work.rows
            root_row = end - len(work.draft) - 1
            rows = {node: row for row, node in enumerate(work.draft, root_row + 1)}
            for column, fork in enumerate(work.forks):
                index, earlier = divmod(fork.position, PAGE_TOKENS)
                pages = [table.pages[index] for table in fork.branch.tables]
                for ancestor in islice(fork.ancestors(), earlier):
                    extra[:, rows.get(ancestor, root_row), column] = pages
        return extra
