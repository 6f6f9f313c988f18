"""The KV cache of a draft model, which uses the same page numbers as the target's.

So it needs no scheduler, and a prefix that the target shares is shared here too. It lags behind the
target while drafting does not pay, and records which tokens each of its own pages holds.
"""

import math
from collections.abc import Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np

from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import Batch
from tokenmill.ir.arrays import indices
from tokenmill.ir.state import PAGE_TOKENS, pages_for
from tokenmill.scheduler.draft_tree import DraftNode
from tokenmill.scheduler.prefix_index import Tokens, common_length
from tokenmill.scheduler.scheduler import SchedulerLimits
from tokenmill.scheduler.sequence import BlockTable, Pages, Sequence
from tokenmill.scheduler.step_plan import Work

# Bounds the pause that catching up with a prompt adds to a step.
_CATCH_UP_ROWS = 96


def paged_group(limits: SchedulerLimits) -> int:
    """The attention group whose page numbers the draft KV cache uses: that of the widest window."""
    windows = [
        0 if group.state.kind == "recurrent" else group.state.window or np.inf
        for group in limits.groups
    ]
    return windows.index(max(windows))


def draft_cache_capacity(limits: SchedulerLimits, groups: int, tree_width: int) -> Capacity:
    nodes = limits.sequences if tree_width == 1 else limits.capacity.out_rows
    rows = _CATCH_UP_ROWS + nodes
    pages = limits.groups[paged_group(limits)].pages
    return Capacity(rows, nodes, (pages,) * groups, limits.capacity.rows + rows)


@dataclass(frozen=True)
class Run:
    """Tokens that the drafting model must compute to guess what follows a node."""

    node: DraftNode
    start: int
    tokens: list[int]
    pages: Pages
    """The block table, without the pages that a sliding window has passed."""
    past: int
    """The place of the first token within those pages."""

    @property
    def gives_guess(self) -> bool:
        return self.start + len(self.tokens) == self.node.position + 1


class DraftKVCache:
    def __init__(self, limits: SchedulerLimits, groups: int, first_place: int = 0) -> None:
        """The model computes nothing before `first_place`, and does not attend there."""
        self._group = paged_group(limits)
        self._groups = groups
        self._first_place = first_place
        self._page_contents: dict[int, tuple[bytes, Tokens]] = {}
        self._whole_pages: WeakKeyDictionary[Sequence, tuple[BlockTable, int]] = WeakKeyDictionary()
        # For each sequence, the index and the number of the last page that was computed for it.
        self._last_pages: WeakKeyDictionary[Sequence, tuple[int, int]] = WeakKeyDictionary()
        self._copies: list[tuple[int, int]] = []

    def runs(self, nodes: Items[DraftNode]) -> list[Run]:
        """The tokens to compute for these nodes. They count as cached, so `batch` must follow."""
        # A batch copies pages before it writes any, so the copies are recorded first.
        for node in nodes:
            if node.parent is None:
                self._follow_swap(node.sequence)
        runs, spare = [], _CATCH_UP_ROWS
        for node in nodes:
            if node.parent is None:
                start, tokens = self._catch_up(node.sequence, 1 + spare, node.position + 1)
                spare -= len(tokens) - 1
            else:
                start, tokens = node.position, [node.token]
                self._prepare_page(node, node.parent)
            runs.append(self._run(node, start, tokens))
        return runs

    def lag(self, sequence: Sequence) -> int:
        """How many of the sequence's computed tokens the cache lacks."""
        first_missing = self._first_missing(sequence, sequence.block_tables[self._group])
        return max(0, sequence.computed - max(self._first_place, first_missing))

    def catch_up_run(self, sequence: Sequence, most_tokens: int, limit: int) -> Run | None:
        """The next tokens that the cache lacks before `limit`, if any. `batch` must follow."""
        self._follow_swap(sequence)
        start, tokens = self._catch_up(sequence, min(most_tokens, _CATCH_UP_ROWS), limit)
        return self._run(DraftNode.root_of(sequence), start, tokens) if tokens else None

    def prompt_runs(self, work: Work) -> Iterator[Run]:
        """Runs that keep up with a chunk of a prompt. `batch` must follow each."""
        for _ in range(math.ceil((work.end - work.start) / _CATCH_UP_ROWS)):
            if (run := self.catch_up_run(work.sequence, _CATCH_UP_ROWS, work.end)) is not None:
                yield run

    def batch(self, runs: Items[Run], tokens: list[int]) -> Batch:
        """The runs as a batch, with an output row for the last token of each."""
        row_starts = indices([0, *accumulate(len(run.tokens) for run in runs)])
        past_lens = indices([run.past for run in runs])
        copies = [(group, *pair) for pair in self._copies for group in range(self._groups)]
        self._copies = []
        table = np.zeros((len(runs), max(len(run.pages) for run in runs)), np.int32)
        for row, run in zip(table, runs, strict=True):
            row[: len(run.pages)] = run.pages
        return Batch(
            tokens=indices(tokens),
            positions=indices([run.start + i for run in runs for i in range(len(run.tokens))]),
            row_starts=row_starts,
            past_lens=past_lens,
            block_tables=(table,) * self._groups,
            out_rows=row_starts[1:] - 1,
            copies=np.array(copies, np.int32).reshape(-1, 3),
            source_lens=np.minimum(past_lens, np.int32(self._first_place)),
        )

    def _run(self, node: DraftNode, start: int, tokens: list[int]) -> Run:
        freed = node.sequence.block_tables[self._group].freed
        pages = node.branch.tables[self._group].pages
        skipped = len(freed) if start >= freed.stop * PAGE_TOKENS else 0
        held = pages[: freed.start] + pages[freed.stop :]
        return Run(node, start, tokens, held, start - skipped * PAGE_TOKENS)

    def _catch_up(self, sequence: Sequence, most_tokens: int, limit: int) -> tuple[int, list[int]]:
        """The position of the first token that the cache lacks, and those up to `limit`."""
        table = sequence.block_tables[self._group]
        start = max(self._first_place, self._first_missing(sequence, table))
        end = min(limit, start + most_tokens)
        if end <= start:
            return start, []
        if start < table.freed.start * PAGE_TOKENS:
            end = min(end, table.freed.start * PAGE_TOKENS)
        for index in range(start // PAGE_TOKENS, pages_for(end)):
            self._page_contents[table.pages[index]] = sequence.page_content(index, end)
            self._last_pages[sequence] = index, table.pages[index]
        return start, sequence.tokens[start:end]

    def _prepare_page(self, node: DraftNode, parent: DraftNode) -> None:
        """Forget what a page held before a draft takes it, and copy the node's ancestors in."""
        index, slot = divmod(node.position, PAGE_TOKENS)
        page = node.branch.tables[self._group].pages[index]
        if node.is_fork or slot == 0:
            self._page_contents.pop(page, None)
        if node.is_fork and slot > 0:
            self._copies.append((parent.branch.tables[self._group].pages[index], page))

    def _follow_swap(self, sequence: Sequence) -> None:
        """If the sequence has adopted a branch's page, fill that from the page it replaced."""
        if sequence not in self._last_pages:
            return
        (index, old), table = self._last_pages[sequence], sequence.block_tables[self._group]
        is_held = index < len(table.pages) and index not in table.freed
        if not is_held or (new := table.pages[index]) == old:
            return
        if self._held_length(sequence, index, old) > self._held_length(sequence, index, new):
            self._copies.append((old, new))
            self._page_contents[new] = self._page_contents[old]

    def _held_length(self, sequence: Sequence, index: int, page: int) -> int:
        """How much of the sequence's page `index` lies in `page`, short of its last token."""
        parent, wanted = sequence.page_content(index, len(sequence.tokens) - 1)
        held_parent, held = self._page_contents.get(page, (b"", ()))
        return common_length(held, wanted) if held_parent == parent else 0

    def _first_missing(self, sequence: Sequence, table: BlockTable) -> int:
        """The first position that the cache lacks. The last token is always computed."""
        known, index = self._whole_pages.get(sequence, (table, 0))
        index = index if known is table else 0
        while True:
            if index in table.freed:
                index = table.freed.stop
            has_page = index < len(table.pages)
            length = self._held_length(sequence, index, table.pages[index]) if has_page else 0
            if length < PAGE_TOKENS:
                self._whole_pages[sequence] = table, index
                return index * PAGE_TOKENS + length
            index += 1
