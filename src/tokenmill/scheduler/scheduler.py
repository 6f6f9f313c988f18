"""Continuous batching (Orca, OSDI 2022) with chunked prefill, priorities and pre-emption.

`request_queue.py` orders the admissions, and `step_budget.py` shares each step. The oldest request
of the most urgent priority always keeps a sequence, which fits the pool alone, so all finish.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Protocol

from tokenmill.contracts.backend import Capacity
from tokenmill.ir.state import PAGE_TOKENS, pages_for
from tokenmill.scheduler.groups import Copies, Group, GroupLimits, open_group
from tokenmill.scheduler.memory_guard import MemoryGuard, SharedMemory
from tokenmill.scheduler.request_queue import RequestQueue
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_budget import EXTRA_OUT_ROWS, Pace, StepBudget
from tokenmill.scheduler.step_plan import Snapshot, StepPlan, Work

# Admission looks past so many sequences that wait for pages from elsewhere.
_MOST_DELAYED = 8


@dataclass(frozen=True)
class SchedulerLimits:
    sequences: int
    chunk_tokens: int
    groups: tuple[GroupLimits, ...]
    kept_sequences: int | None = None
    """How many finished sequences stay in the prefix cache. None keeps all that fit."""
    mixes_phases: bool = True
    """Whether sequences decode in the steps where another one prefills."""
    input_rows: int = 0
    """The size of a batch for an encoder, which runs beside the steps."""
    shared_memory: SharedMemory | None = None
    """None if the memory for all pages is set aside."""
    span_tokens: int = 0
    """The most tokens of an image, if those see each other. A chunk takes them whole."""

    @property
    def longest_chunk(self) -> int:
        return max(self.chunk_tokens, self.span_tokens)

    @property
    def takes_snapshots(self) -> bool:
        """Whether some state, recurrent or a window, can be resumed only where it was kept."""
        return any(group.state.kind != "full" for group in self.groups)

    @property
    def capacity(self) -> Capacity:
        rows = self.longest_chunk + self.sequences
        pages = tuple(group.pages for group in self.groups)
        return Capacity(rows, self.sequences + EXTRA_OUT_ROWS, pages, self.input_rows)


class Delays(Protocol):
    """Holds sequences back until stored pages have come. Later ones pass them meanwhile."""

    def delays(self, scheduler: "Scheduler", sequence: Sequence, cached: int) -> bool:
        """Whether a sequence, with so many tokens cached, waits for more. If not, it starts."""

    def still_delays(self, sequence: Sequence) -> bool:
        """Whether it is known to wait, which spares looking up its pages."""


class Scheduler:
    def __init__(
        self, limits: SchedulerLimits, delays: Delays | None = None, depth: int = 1
    ) -> None:
        """The sequences that decode are divided among the `depth` steps that may be in flight."""
        self._depth = depth
        self.limits = limits
        self._delays = delays
        self.groups = [open_group(*pair, limits.longest_chunk) for pair in enumerate(limits.groups)]
        self._recurrent = [
            index for index, own in enumerate(limits.groups) if own.state.kind == "recurrent"
        ]
        self._has_window = any(own.state.kind == "window" for own in limits.groups)
        self._guard = None
        if limits.shared_memory is not None:
            self._guard = MemoryGuard(limits.shared_memory, [own.pool for own in self.groups])
        # A bound method would make a cycle, which keeps the model until a garbage collection.
        self.waiting = RequestQueue(partial(_uncached_tokens, self.groups))
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._copies: Copies = []
        self._lacks_room: Sequence | None = None
        # The waiting sequences that go on from cached pages: choices, and the pre-empted.
        self._resuming: set[Sequence] = set()
        # How much of a waiting sequence was cached when it was last looked up.
        self._known_cached: dict[Sequence, int] = {}

    def add(self, sequence: Sequence) -> None:
        if self.limits.takes_snapshots:
            for other in filter(None, [*self.running, self.waiting.latest]):
                _snapshot_common_prefix(other, sequence)
        if sequence.leader is not None:
            self._resuming.add(sequence)
        self.waiting.add(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Remove a sequence, whatever its state. Call it between a commit and the next plan."""
        if sequence.finished:
            return
        if sequence in self.waiting:
            self._forget_wait(sequence)
        else:
            self._release(sequence)
        self.waiting.finish(sequence)
        sequence.finished = True

    def replace_tokens(self, changes: Mapping[Sequence, list[int]]) -> None:
        """Let running sequences go on from other tokens, whose last one gets an output row.

        They keep their places in the batch, and find each other's pages in the prefix cache.
        """
        for sequence in changes:
            self._release_pages(sequence)
        for sequence, tokens in changes.items():
            sequence.replace_tokens(tokens)
            cached = self.cached_length(sequence)
            if all(group.can_admit(sequence, cached) for group in self.groups):
                self._give_pages(sequence, cached)
            else:
                self.running.remove(sequence)
                self._put_back(sequence)

    def out_of_memory(self) -> Sequence | None:
        """The lowest-ranked sequence that needs memory the host lacks. Ask before each plan."""
        if self._guard is None:
            return None
        self._guard.start_step()
        # One that decodes within a page needs none.
        writers = [
            own
            for own in self.running
            if own.computed % PAGE_TOKENS == 0 or len(own.tokens) - own.computed > 1
        ]
        for index, group in enumerate(self.groups):
            if any(map(group.needs_blank_page, writers)) and self._guard.is_exhausted(index):
                return _last_in_rank(list(filter(group.needs_blank_page, writers)))
        return None

    def plan(
        self,
        pace: Pace | None = None,
        may_preempt: bool = True,
        chain_to: StepPlan | None = None,
        holds_streams: bool = False,
        slices_spans: bool = False,
    ) -> StepPlan:
        """Plan a token for each sequence that decodes, and chunks for those further behind.

        A step in flight needs its sequences' pages. So without `may_preempt`, the plan is empty
        when a sequence would have to be pre-empted. `chain_to` is the one step in flight: each
        sequence whose next token it samples gets a chained row, where there is room.
        With `holds_streams`, a step that has prefill decodes nothing. With `slices_spans`, the
        caller takes on `StepPlan.long_spans`. Otherwise such a span makes its step longer.
        """
        limits, plan = self.limits, StepPlan()
        budget = StepBudget(limits.chunk_tokens, pace, limits.span_tokens, slices_spans)
        preemptions = self.preemptions
        if not self._grow_running(may_preempt):
            return plan
        for sequence in self.running:
            if len(sequence.tokens) - sequence.computed > 1:
                budget.add(sequence)
        # Admitting straight after pages have run out would only cause the next pre-emption.
        may_admit = bool(self.waiting) and preemptions == self.preemptions
        if may_admit and not self._admit_all(budget, may_preempt):
            return plan
        chunks = budget.divide()
        decodes = not chunks or (self.limits.mixes_phases and not holds_streams)
        plan.work = self._single_rows(self._decoders_per_step() if decodes else 0)
        for sequence, tokens in chunks.items():
            start, end = sequence.computed, sequence.computed + tokens
            outputs = range(max(start, sequence.wants_logits_from), end)
            plan.work.append(Work(sequence, start, end, outputs))
        for sequence, end in budget.long_spans.items():
            sequence.is_in_slices = True
            plan.long_spans.append(Work(sequence, sequence.computed, end, range(0)))
        if decodes and chain_to is not None:
            self._add_chained_rows(plan, chain_to)
        if self._recurrent:
            self._add_snapshots(plan)
        if plan.work:  # Otherwise no batch runs, and the copies wait for the next.
            plan.copies = self.take_copies()
        plan.spare_rows = budget.spare_rows
        self._trim_cache()
        return plan

    def take_copies(self) -> Copies:
        copies, self._copies = self._copies, []
        return copies

    def commit(self, plan: StepPlan) -> None:
        """Count a submitted plan as computed, all but its drafts and chained rows."""
        while plan.snapshots:
            sequence, length, index, page = plan.snapshots.pop()
            pool = self.groups[index].pool
            pool.publish(page, *sequence.page_content(pages_for(length) - 1, length))
            pool.release_early(page, is_expendable=False)
        for work in plan.work:
            if work.token_source is not None:
                continue
            sequence, end = work.sequence, work.end
            sequence.computed, sequence.is_in_slices = end, False
            if sequence.wants_logits_from < end:
                sequence.wants_logits_from = end
            fills_page = work.start // PAGE_TOKENS != end // PAGE_TOKENS
            if fills_page or self._has_window or not sequence.caught_up_once:
                for group in self.groups:
                    group.advance(sequence)
                sequence.caught_up_once |= sequence.pending == 0

    def confirm_chained_rows(self, plan: StepPlan) -> StepPlan:
        """Keep the chained rows of the sequences that have gone on. The caller commits the result.

        Call it once the tokens of the step before `plan` are in their sequences.
        """
        confirmed = StepPlan()
        for work in plan.work:
            sequence = work.sequence
            if work.token_source is None or sequence.finished:
                continue
            for group, table in zip(self.groups, sequence.block_tables, strict=True):
                if table.scratch:  # Keys and values went straight to the sequence's own pages.
                    group.confirm(sequence, table, 1)
                    group.release_scratch(sequence)
            confirmed.work.append(Work(sequence, work.start, work.end, work.outputs))
        return confirmed

    def abandon(self, plan: StepPlan) -> None:
        """Keep what a failed step has half written out of the cache. Finish its sequences next."""
        while plan.snapshots:
            snapshot = plan.snapshots.pop()
            self.groups[snapshot.group].pool.release_early(snapshot.page, is_expendable=True)
        for work in plan.work:
            work.sequence.computed = 0

    def check(self) -> None:
        """Raise AssertionError if a page has leaked."""
        assert not any(sequence.block_tables for sequence in self.waiting)
        for index, group in enumerate(self.groups):
            group.pool.check(
                page for own in self.running for page in own.block_tables[index].held()
            )

    def _single_rows(self, decoders: int) -> list[Work]:
        """A row for each sequence that is one token behind, but at most `decoders` that decode."""
        works = []
        for sequence in self.running:
            start, end = sequence.computed, len(sequence.tokens)
            if end - start != 1 or (sequence.barrier is not None and sequence.barrier < end):
                continue
            if sequence.caught_up_once:
                if not decoders:
                    continue
                decoders -= 1
            outputs = range(start if sequence.wants_logits_from < end else end, end)
            works.append(Work(sequence, start, end, outputs, []))
        return works

    def _add_chained_rows(self, plan: StepPlan, earlier: StepPlan) -> None:
        out_rows = 0
        for work in earlier.work:
            out_rows += len(work.outputs)
            sequence, position = work.sequence, work.end
            awaits_token = position == len(sequence.tokens) and not sequence.finished
            if not awaits_token or position + 1 >= sequence.max_length:
                continue
            has_page = position < sequence.paged_length and not self._recurrent
            if has_page or self._reserve(sequence, position + 1):
                outputs = range(position, position + 1)
                plan.work.append(Work(sequence, position, position + 1, outputs, [], out_rows - 1))

    def _reserve(self, sequence: Sequence, length: int) -> bool:
        """Make room for unconfirmed tokens up to `length` in every group, or return False."""
        tables = zip(self.groups, sequence.block_tables, strict=True)
        if all(group.reserve(sequence, own, length) for group, own in tables):
            return True
        for group in self.groups:
            group.release_scratch(sequence)
        return False

    def _add_snapshots(self, plan: StepPlan) -> None:
        """Give pages to the snapshots within the plan's chunks, the latest first."""
        for work in plan.work:
            for length in reversed(work.sequence.snapshot_lengths):
                has_room = all(self.groups[index].pool.has_room(1) for index in self._recurrent)
                if work.start < length <= work.end and has_room:
                    plan.snapshots += [
                        Snapshot(work.sequence, length, index, self.groups[index].pool.allocate())
                        for index in self._recurrent
                    ]

    def _decoders_per_step(self) -> int:
        """A share of the decoding sequences, so that each step in flight has some."""
        if self._depth == 1:
            return self.limits.sequences
        return math.ceil(sum(own.caught_up_once for own in self.running) / self._depth) or 1

    def _grow_running(self, may_preempt: bool) -> bool:
        """Give the running sequences pages for their new tokens, pre-empting the last in rank."""
        for sequence in [own for own in self.running if len(own.tokens) > own.paged_length]:
            while sequence.block_tables and not self._grow(sequence):
                if not may_preempt:
                    return False
                self._preempt(_last_in_rank(self.running))
        return True

    def _grow(self, sequence: Sequence) -> bool:
        length = sequence.max_length
        for group, table in zip(self.groups, sequence.block_tables, strict=True):
            if not group.grow(sequence):
                return False
            if not table.is_recurrent:
                length = min(length, len(table.pages) * PAGE_TOKENS)
        sequence.paged_length = length
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._put_back(sequence)

    def _put_back(self, sequence: Sequence) -> None:
        self._resuming.add(sequence)
        self.waiting.put_back(sequence)
        self.preemptions += 1

    def _admit_all(self, budget: StepBudget, may_preempt: bool) -> bool:
        """Admit waiting sequences. Returns False if a pre-emption must wait for steps in flight."""
        delayed: set[Sequence] = set()
        while len(delayed) < _MOST_DELAYED and (sequence := self._next_candidate(budget, delayed)):
            victim = self._victim_for(sequence)
            is_full = len(self.running) >= self.limits.sequences
            if victim is None and (is_full or sequence is self._lacks_room):
                break
            cached = self._known_cached[sequence] = self.cached_length(sequence)
            if self._is_being_computed(sequence, cached):
                delayed.add(sequence)
                continue
            has_room = all(group.can_admit(sequence, cached) for group in self.groups)
            if victim is None and not has_room:
                # Decoding frees nothing, so its pages are not looked up again until a release.
                if all(map(_only_decodes, self.running)):
                    self._lacks_room = sequence
                break
            if (is_full or not has_room) and not may_preempt:
                return False
            if has_room and self._delays and self._delays.delays(self, sequence, cached):
                delayed.add(sequence)
                continue
            if victim is not None and (is_full or not has_room):
                self._preempt(victim)
                budget.remove(victim)
            if has_room:
                self._admit(sequence, cached)
                if sequence.pending > 1:
                    budget.add(sequence)
        return True

    def _next_candidate(self, budget: StepBudget, delayed: set[Sequence]) -> Sequence | None:
        """The first in the queue that waits for nothing else. Those that do join `delayed`."""
        for sequence in self.waiting.candidates(budget.has_turn):
            if sequence in delayed or not sequence.is_ready:
                continue
            is_fetching = self._delays is not None and self._delays.still_delays(sequence)
            cached = self._known_cached.get(sequence)
            if not is_fetching and (
                cached is None or not self._is_being_computed(sequence, cached)
            ):
                return sequence
            delayed.add(sequence)
            if len(delayed) >= _MOST_DELAYED:
                break
        return None

    def _victim_for(self, sequence: Sequence) -> Sequence | None:
        """The running sequence that must give way to this one if room is short, if any does.

        The victim is less urgent, or its request would keep as many running as this one's.
        """
        if not self.running:
            return None
        victim = _last_in_rank(self.running)
        own, other = sequence.request, victim.request
        gives_way = (other.priority, other.running) >= (own.priority, own.running + 2)
        return victim if gives_way else None

    def _is_being_computed(self, sequence: Sequence, cached: int) -> bool:
        """Whether a running prompt is about to compute a further page of this one."""
        for other in self.running:
            if other.pending <= 1 or other.request.priority > sequence.request.priority:
                continue
            pages = max(cached, other.computed) // PAGE_TOKENS + 1
            is_of_use = pages * PAGE_TOKENS <= sequence.wants_logits_from
            if is_of_use and sequence.shares_pages(other, pages):
                return True
        return False

    def _forget_wait(self, sequence: Sequence) -> None:
        self._resuming.discard(sequence)
        self._known_cached.pop(sequence, None)

    def _admit(self, sequence: Sequence, cached: int) -> None:
        if self._has_window:  # Where this prompt parts from an earlier one, the next may too.
            limit = sequence.wants_logits_from
            sequence.add_snapshot(max(own.cached_length(sequence, limit) for own in self.groups))
        self._give_pages(sequence, cached)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        self._forget_wait(sequence)
        self.waiting.admit(sequence, self.running)
        self.running.append(sequence)

    def _give_pages(self, sequence: Sequence, cached: int) -> None:
        sequence.block_tables = [
            group.admit(sequence, cached, self._copies) for group in self.groups
        ]
        sequence.computed = cached
        if sequence.barrier is not None:
            sequence.barrier = cached

    def cached_length(self, sequence: Sequence) -> int:
        """The furthest point from which every group can go on."""
        return _cached_length(self.groups, sequence)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._release_pages(sequence)

    def _release_pages(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.release(sequence)
        sequence.block_tables, sequence.computed, sequence.paged_length = [], 0, 0
        sequence.is_in_slices = False
        self._lacks_room = None

    def _trim_cache(self) -> None:
        if self.limits.kept_sequences is not None and not self._resuming:
            for group in self.groups:
                group.pool.keep_only_latest(self.limits.kept_sequences)


def _cached_length(groups: list[Group], sequence: Sequence) -> int:
    length, agreeing = sequence.wants_logits_from, 0
    for group in cycle(groups):
        own = group.cached_length(sequence, length)
        length, agreeing = own, agreeing + 1 if own == length else 1
        if agreeing == len(groups):
            break
    return length


def _uncached_tokens(groups: list[Group], sequence: Sequence) -> int:
    """The work that a waiting sequence is expected to bring."""
    if sequence.leader is not None and sequence.cached_tokens is None:
        return 1
    return len(sequence.tokens) - _cached_length(groups, sequence)


def _last_in_rank(sequences: list[Sequence]) -> Sequence:
    """Of the least urgent, the latest sequence of the request that has the most running."""

    def rank(sequence: Sequence) -> tuple[int, int, int]:
        request = sequence.request
        return request.priority, request.running, request.arrival

    return max(reversed(sequences), key=rank)


def _only_decodes(sequence: Sequence) -> bool:
    return sequence.pending <= 1 and not any(table.scratch for table in sequence.block_tables)


def _snapshot_common_prefix(earlier: Sequence, later: Sequence) -> None:
    """Have the earlier sequence keep its state after the pages that both begin with."""
    counts = range(1, later.wants_logits_from // PAGE_TOKENS + 1)
    shared = PAGE_TOKENS * bisect_left(
        counts, True, key=lambda n: not later.shares_pages(earlier, n)
    )
    if shared > earlier.computed and later.leader is None:
        earlier.add_snapshot(shared)
