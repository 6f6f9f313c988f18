"""Continuous batching, first come first served.

The oldest sequence is never pre-empted and fits the pool alone, so every sequence finishes.
"""

from collections import OrderedDict
from dataclasses import dataclass

from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import PAGE_TOKENS, pages_for
from tokenmill.scheduler.page_pool import PagePool
from tokenmill.scheduler.prefix_index import page_key
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import StepPlan, Work

# Logits are a vocabulary wide, so a step gives only so many beyond one for each sequence.
_EXTRA_OUT_ROWS = 32


@dataclass(frozen=True)
class SchedulerLimits:
    sequences: int
    chunk_tokens: int
    pages: int
    kept_sequences: int | None = None
    """How many finished sequences stay in the prefix cache. None keeps all that fit."""
    mixes_phases: bool = True
    """Whether sequences decode in the steps where another one prefills."""

    @property
    def capacity(self) -> Capacity:
        rows = self.chunk_tokens + self.sequences
        return Capacity(rows, self.sequences + _EXTRA_OUT_ROWS, self.pages)


@dataclass
class _Budget:
    tokens: int
    extra_out_rows: int = _EXTRA_OUT_ROWS


class Scheduler:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def finish(self, sequence: Sequence) -> None:
        """Remove a sequence, whatever its state. Call it between a commit and the next plan."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif not sequence.finished:
            self.running.remove(sequence)
            self._release(sequence)
        sequence.finished = True

    def plan(self, chunk_tokens: int | None = None) -> StepPlan:
        """Plan a token for each sequence that decodes, and a chunk for those further behind."""
        plan = StepPlan()
        budget = _Budget(min(chunk_tokens or self.limits.chunk_tokens, self.limits.chunk_tokens))
        preemptions = self.preemptions
        self._grow_running()
        for sequence in self.running:
            self._add_work(plan, sequence, budget)
        # Admitting straight after a pre-emption would only cause the next one.
        has_room = preemptions == self.preemptions
        while has_room and budget.tokens > 0 and (admitted := self._admit_next(plan)):
            self._add_work(plan, admitted, budget)
        if not self.limits.mixes_phases:
            plan.work = [work for work in plan.work if work.sequence.pending > 1] or plan.work
        self._trim_cache()
        return plan

    def commit(self, plan: StepPlan) -> None:
        for work in plan.work:
            sequence = work.sequence
            sequence.computed = work.end
            sequence.wants_logits_from = max(sequence.wants_logits_from, work.end)
            while (len(sequence.page_keys) + 1) * PAGE_TOKENS <= work.end:
                self._publish_next_page(sequence)
            if sequence.pending == 0 and not sequence.caught_up_once:
                sequence.caught_up_once = True
                self._publish_next_page(sequence)

    def check(self) -> None:
        """Raise AssertionError if a page has leaked."""
        assert not any(sequence.pages for sequence in self.waiting)
        self.pool.check(page for sequence in self.running for page in sequence.pages)

    def _add_work(self, plan: StepPlan, sequence: Sequence, budget: _Budget) -> None:
        start = sequence.computed
        first_output = max(start, sequence.wants_logits_from)
        end = len(sequence.tokens)
        if sequence.pending > 1:
            end = min(end, start + budget.tokens, first_output + 1 + budget.extra_out_rows)
            budget.tokens -= end - start
            budget.extra_out_rows -= max(0, end - first_output - 1)
        if end > start:
            plan.work.append(Work(sequence, start, end, range(first_output, end)))

    def _grow_running(self) -> None:
        """Give the running sequences pages for their new tokens, pre-empting the youngest."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if len(sequence.pages) * PAGE_TOKENS >= len(sequence.tokens):
                index += 1
            elif self.pool.has_room(1):
                sequence.pages.append(self.pool.allocate())
            else:
                self._preempt(self.running.pop())

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _admit_next(self, plan: StepPlan) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.limits.sequences:
            return None
        sequence = next(iter(self.waiting))
        needed = pages_for(len(sequence.tokens))
        if not sequence.is_ready:
            return None
        match = self.pool.index.match(sequence.root, sequence.tokens, sequence.wants_logits_from)
        if not self.pool.has_room(needed, match.pages):
            return None

        for page in match.pages:
            self.pool.share(page)
        sequence.pages = match.pages + [
            self.pool.allocate() for _ in range(needed - len(match.pages))
        ]
        # The source may just have been handed out, but copies run before anything is written.
        if match.partial_page is not None:
            plan.copies.append((match.partial_page, sequence.pages[len(match.pages)]))
        sequence.page_keys = match.keys
        sequence.computed = match.tokens
        if sequence.cached_tokens is None:
            sequence.cached_tokens = match.tokens
        del self.waiting[sequence]
        self.running.append(sequence)
        return sequence

    def _publish_next_page(self, sequence: Sequence) -> None:
        """Offer the computed part of the first page that has no key yet."""
        index = len(sequence.page_keys)
        start = index * PAGE_TOKENS
        tokens = tuple(sequence.tokens[start : min(start + PAGE_TOKENS, sequence.computed)])
        if not tokens:
            return
        parent = sequence.page_keys[-1] if index else sequence.root
        self.pool.publish(sequence.pages[index], parent, tokens)
        if len(tokens) == PAGE_TOKENS:
            sequence.page_keys.append(page_key(parent, tokens))

    def _release(self, sequence: Sequence) -> None:
        self._publish_next_page(sequence)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.page_keys, sequence.computed = [], [], 0

    def _trim_cache(self) -> None:
        # A choice that waits for a place in the batch still needs its leader's pages.
        follower_waits = bool(self.waiting) and next(iter(self.waiting)).leader is not None
        if self.limits.kept_sequences is not None and not follower_waits:
            self.pool.keep_only_latest(self.limits.kept_sequences)
