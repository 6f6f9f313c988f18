"""Continuous batching (Orca, OSDI 2022) with chunked prefill, first come first served.

The oldest sequence is never pre-empted and fits the pool alone, so every sequence finishes.
"""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice

from tokenmill.contracts.backend import Capacity
from tokenmill.ir.state import PAGE_TOKENS, pages_for
from tokenmill.scheduler.groups import Copies, GroupLimits, open_group
from tokenmill.scheduler.memory_guard import MemoryGuard, SharedMemory
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import Snapshot, StepPlan, Work

# Logits are a vocabulary wide, so a step gives only so many beyond one for each sequence.
EXTRA_OUT_ROWS = 32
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

    @property
    def takes_snapshots(self) -> bool:
        """Whether some state, recurrent or a window, can be resumed only where it was kept."""
        return any(group.state.kind != "full" for group in self.groups)

    @property
    def capacity(self) -> Capacity:
        rows = self.chunk_tokens + self.sequences
        pages = tuple(group.pages for group in self.groups)
        return Capacity(rows, self.sequences + EXTRA_OUT_ROWS, pages, self.input_rows)


@dataclass
class _Budget:
    tokens: int
    decoders: int
    extra_out_rows: int = EXTRA_OUT_ROWS


Delays = Callable[["Scheduler", Sequence, int], bool]
"""Whether a sequence, with so many tokens cached, waits for more. Later ones pass it meanwhile."""


class Scheduler:
    def __init__(
        self, limits: SchedulerLimits, delays: Delays | None = None, depth: int = 1
    ) -> None:
        """The sequences that decode are divided among the `depth` steps that may be in flight."""
        self._depth = depth
        self.limits = limits
        self._delays = delays
        self.groups = [open_group(*pair, limits.chunk_tokens) for pair in enumerate(limits.groups)]
        self._recurrent = [
            index for index, own in enumerate(limits.groups) if own.state.kind == "recurrent"
        ]
        self._has_window = any(own.state.kind == "window" for own in limits.groups)
        self._guard = None
        if limits.shared_memory is not None:
            self._guard = MemoryGuard(limits.shared_memory, [own.pool for own in self.groups])
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._copies: Copies = []
        self._lacks_room: Sequence | None = None

    def add(self, sequence: Sequence) -> None:
        if self.limits.takes_snapshots:
            for other in [*self.running, *islice(reversed(self.waiting), 1)]:
                _snapshot_common_prefix(other, sequence)
        self.waiting[sequence] = None

    def finish(self, sequence: Sequence) -> None:
        """Remove a sequence, whatever its state. Call it between a commit and the next plan."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif not sequence.finished:
            self.running.remove(sequence)
            self._release(sequence)
        sequence.finished = True

    def out_of_memory(self) -> Sequence | None:
        """The youngest sequence that needs memory which the host lacks. Ask before each plan."""
        if self._guard is None:
            return None
        self._guard.start_step()
        for sequence in reversed(self.running):
            for index, group in enumerate(self.groups):
                if group.needs_blank_page(sequence) and self._guard.is_exhausted(index):
                    return sequence
        return None

    def plan(
        self,
        chunk_tokens: int | None = None,
        may_preempt: bool = True,
        chain_to: StepPlan | None = None,
    ) -> StepPlan:
        """Plan a token for each sequence that decodes, and a chunk for those further behind.

        A step in flight needs its sequences' pages. So without `may_preempt`, the plan is empty
        when pages are short. `chain_to` is the one step in flight: each sequence whose next token
        it samples gets a chained row, where there is room.
        """
        plan = StepPlan()
        tokens = min(chunk_tokens or self.limits.chunk_tokens, self.limits.chunk_tokens)
        budget = _Budget(tokens, self._decoders_per_step())
        preemptions = self.preemptions
        if not self._grow_running(may_preempt):
            return plan
        for sequence in self.running:
            self._add_work(plan, sequence, budget)
        # Admitting straight after a pre-emption would only cause the next one.
        has_room = preemptions == self.preemptions
        while has_room and budget.tokens > 0 and (admitted := self._admit_next()):
            self._add_work(plan, admitted, budget)
        prefills = [work for work in plan.work if work.sequence.pending > 1]
        if prefills and not self.limits.mixes_phases:
            plan.work = prefills
        elif chain_to is not None:
            self._add_chained_rows(plan, chain_to)
        if self._recurrent:
            self._add_snapshots(plan)
        if plan.work:  # Otherwise no batch runs, and they wait for the next.
            plan.copies = self.take_copies()
        plan.spare_rows = min(budget.tokens, budget.extra_out_rows)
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
            sequence = work.sequence
            sequence.computed = work.end
            sequence.wants_logits_from = max(sequence.wants_logits_from, work.end)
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
                group.confirm(sequence, table.pages, 1)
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

    def _add_work(self, plan: StepPlan, sequence: Sequence, budget: _Budget) -> None:
        start = sequence.computed
        first_output = max(start, sequence.wants_logits_from)
        end = len(sequence.tokens)
        if sequence.barrier is not None:
            end = min(end, sequence.barrier)
        if sequence.pending > 1:
            if start < sequence.source_length:
                end = min(end, sequence.source_length)
            end = min(end, start + budget.tokens, first_output + 1 + budget.extra_out_rows)
            budget.tokens -= end - start
            budget.extra_out_rows -= max(0, end - first_output - 1)
        elif end > start and sequence.caught_up_once:
            end = min(end, start + budget.decoders)
            budget.decoders -= end - start
        if end > start:
            plan.work.append(Work(sequence, start, end, range(first_output, end)))

    def _add_chained_rows(self, plan: StepPlan, earlier: StepPlan) -> None:
        out_rows = 0
        for work in earlier.work:
            out_rows += len(work.outputs)
            sequence, position = work.sequence, work.end
            awaits_token = position == len(sequence.tokens) and not sequence.finished
            if not awaits_token or position + 1 >= sequence.max_length:
                continue
            tables = zip(self.groups, sequence.block_tables, strict=True)
            if all(group.reserve(sequence, own.pages, position + 1) for group, own in tables):
                outputs = range(position, position + 1)
                plan.work.append(Work(sequence, position, position + 1, outputs, [], out_rows - 1))
            else:
                for group in self.groups:
                    group.release_scratch(sequence)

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
        """Give the running sequences pages for their new tokens, pre-empting the youngest."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if all(group.grow(sequence) for group in self.groups):
                index += 1
            elif may_preempt:
                self._preempt(self.running.pop())
            else:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _admit_next(self) -> Sequence | None:
        delayed: list[Sequence] = []
        for sequence in self.waiting:
            if len(self.running) >= self.limits.sequences or len(delayed) >= _MOST_DELAYED:
                break
            if sequence.leader in delayed:
                continue
            if not sequence.is_ready or sequence is self._lacks_room:
                break
            cached = self.cached_length(sequence)
            if not all(group.can_admit(sequence, cached) for group in self.groups):
                # Decoding frees nothing, so its pages are not looked up again until a release.
                if all(map(_only_decodes, self.running)):
                    self._lacks_room = sequence
                break
            if self._is_being_computed(sequence, cached):
                break
            if self._delays is None or not self._delays(self, sequence, cached):
                return self._admit(sequence, cached)
            delayed.append(sequence)
        return None

    def _is_being_computed(self, sequence: Sequence, cached: int) -> bool:
        """Whether a running sequence is about to compute a further page of this one."""
        for other in self.running:
            pages = max(cached, other.computed) // PAGE_TOKENS + 1
            is_of_use = pages * PAGE_TOKENS <= sequence.wants_logits_from
            if is_of_use and sequence.shares_pages(other, pages):
                return True
        return False

    def _admit(self, sequence: Sequence, cached: int) -> Sequence:
        if self._has_window:  # Where this prompt parts from an earlier one, the next may too.
            limit = sequence.wants_logits_from
            sequence.add_snapshot(max(own.cached_length(sequence, limit) for own in self.groups))
        sequence.block_tables = [
            group.admit(sequence, cached, self._copies) for group in self.groups
        ]
        sequence.computed = cached
        if sequence.barrier is not None:
            sequence.barrier = cached
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        del self.waiting[sequence]
        self.running.append(sequence)
        return sequence

    def cached_length(self, sequence: Sequence) -> int:
        """The furthest point from which every group can go on."""
        length, agreeing = sequence.wants_logits_from, 0
        for group in cycle(self.groups):
            own = group.cached_length(sequence, length)
            length, agreeing = own, agreeing + 1 if own == length else 1
            if agreeing == len(self.groups):
                break
        return length

    def _release(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.release(sequence)
        sequence.block_tables, sequence.computed = [], 0
        self._lacks_room = None

    def _trim_cache(self) -> None:
        # A choice that waits for a place in the batch still needs its leader's pages.
        follower_waits = bool(self.waiting) and next(iter(self.waiting)).leader is not None
        if self.limits.kept_sequences is not None and not follower_waits:
            for group in self.groups:
                group.pool.keep_only_latest(self.limits.kept_sequences)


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
