"""Drafters for the heads in models/draft_heads.py, which read the target's hidden states."""

import contextlib
from collections.abc import Sequence as Items
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.backend import NativeExecutor
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import StepError
from tokenmill.engine.encoder import run_whole
from tokenmill.engine.speculation.draft_cache import DraftKVCache, Run, paged_group
from tokenmill.engine.speculation.drafter import Drafter, Guess
from tokenmill.engine.speculation.small_model import CachingDrafter, likeliest_tokens
from tokenmill.ir.arrays import F32, I32, indices
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import PAGE_TOKENS
from tokenmill.quant.formats import numpy_type
from tokenmill.scheduler.draft_tree import DraftNode
from tokenmill.scheduler.scheduler import SchedulerLimits
from tokenmill.scheduler.sequence import Pages
from tokenmill.scheduler.step_plan import Work


def state_page_bytes(width: int) -> int:
    return 2 * PAGE_TOKENS * width


class HiddenStates:
    """The target's state at each cached token, kept by page so that a cached prefix has them."""

    def __init__(self, limits: SchedulerLimits, width: int) -> None:
        self.group = paged_group(limits)
        shape = (limits.groups[self.group].pages, PAGE_TOKENS, width)
        self._pages = np.zeros(shape, np.uint16).view(numpy_type("bf16"))

    def store(self, batch: Batch, states: F32) -> None:
        for group, source, target in batch.copies.tolist():
            if group == self.group:
                self._pages[target] = self._pages[source]
        sequences = np.arange(len(batch.past_lens)).repeat(np.diff(batch.row_starts))
        places = np.arange(len(states)) + (batch.past_lens - batch.row_starts[:-1])[sequences]
        pages = batch.block_tables[self.group][sequences, places // PAGE_TOKENS]
        self._pages[pages, places % PAGE_TOKENS] = states
        if batch.extra_pages is not None:
            extra = batch.extra_pages[self.group]
            rows, _ = np.nonzero(extra >= 0)
            self._pages[extra[extra >= 0], places[rows] % PAGE_TOKENS] = states[rows]

    def forget_page(self, group: int, page: int) -> None:
        """Otherwise the states of its last user, who may be another caller, would steer guesses."""
        if group == self.group:
            self._pages[page] = 0

    def read(self, pages: Pages, start: int, count: int) -> F32:
        places = range(start, start + count)
        own = [pages[place // PAGE_TOKENS] for place in places]
        states: F32 = self._pages[own, indices(places) % PAGE_TOKENS].astype(np.float32)
        return states


class EagleDrafter(CachingDrafter):
    """EAGLE (arXiv:2401.15077), EAGLE-3 (arXiv:2503.01840) and MTP (arXiv:2412.19437).

    At each position the head takes that token's embedding and the hidden state of the token before.
    """

    _executor: NativeExecutor

    def __init__(
        self,
        executor: NativeExecutor,
        plan: ModelPlan,
        target: NativeExecutor,
        limits: SchedulerLimits,
        target_tokens: I32,
    ) -> None:
        """`target_tokens` has the target's token for each of the head's logits."""
        self._executor = executor
        self._target = target
        self._target_tokens = target_tokens
        self._fuses = "fuse" in plan.programs
        self._cache = DraftKVCache(limits, len(plan.state), first_place=1)
        self._states = HiddenStates(limits, plan.programs["embed"].result.width)
        # Within a draft, the head's own output stands in for the target's state.
        self._outputs: WeakKeyDictionary[DraftNode, F32] = WeakKeyDictionary()

    def observe(self, batch: Batch) -> None:
        states = self._target.tapped(batch)
        if self._fuses:
            states = run_whole(self._executor, "fuse", Batch.of_rows(states))
        self._states.store(batch, states)

    def follow(self, works: Items[Work]) -> None:
        """The head reads a prompt beside the target, so that it can guess from the first token."""
        for work in works:
            if work.end - work.start == 1 or not work.sequence.block_tables:
                continue
            with contextlib.suppress(StepError):  # Without memory for it, only guesses suffer.
                for run in self._cache.prompt_runs(work):
                    self._prefill(run)

    def forget_page(self, group: int, page: int) -> None:
        self._states.forget_page(group, page)

    def guess(self, nodes: Items[DraftNode], width: int) -> list[list[Guess]]:
        runs = self._cache.runs(nodes)
        batch = self._batch(runs)
        guesses = likeliest_tokens(self._executor, batch, width, len(self._target_tokens))
        for run, output in zip(runs, self._executor.tapped(batch), strict=True):
            self._outputs[run.node] = output
        return [
            [Guess(int(self._target_tokens[token]), confidence) for token, confidence in own]
            if run.gives_guess
            else []
            for run, own in zip(runs, guesses, strict=True)
        ]

    def _batch(self, runs: Items[Run]) -> Batch:
        tokens = indices([max(token, 0) for run in runs for token in run.tokens])
        embedded = run_whole(self._executor, "embed", Batch.of_rows(tokens))
        features = np.hstack([embedded, np.vstack(list(map(self._earlier_states, runs)))])
        batch = self._cache.batch(runs, list(range(-1, -1 - len(tokens), -1)))
        return replace(batch, features=features)

    def _earlier_states(self, run: Run) -> NDArray[np.float32]:
        if run.node.parent is not None:
            return self._outputs[run.node.parent]
        return self._states.read(run.pages, run.past - 1, len(run.tokens))


class MedusaDrafter(Drafter):
    """Medusa (arXiv:2401.10774).

    Head n guesses what follows any node at depth n, from the hidden state that gave the root.
    """

    def __init__(
        self,
        executor: NativeExecutor,
        plan: ModelPlan,
        target: NativeExecutor,
        limits: SchedulerLimits,
    ) -> None:
        self._executor = executor
        self._target = target
        self._heads = list(plan.programs)
        self._states = HiddenStates(limits, plan.programs["main"].ops[0].out.width)

    def observe(self, batch: Batch) -> None:
        self._states.store(batch, self._target.tapped(batch))

    def forget_page(self, group: int, page: int) -> None:
        self._states.forget_page(group, page)

    def guess(self, nodes: Items[DraftNode], width: int) -> list[list[Guess]]:
        depth = len(nodes[0].guessed_tokens())
        if depth >= len(self._heads):
            return [[] for _ in nodes]
        sequences = list(dict.fromkeys(node.sequence for node in nodes))
        states = [
            self._states.read(own.block_tables[self._states.group].pages, len(own.tokens) - 2, 1)
            for own in sequences
        ]
        batch, head = Batch.of_rows(np.vstack(states)), self._heads[depth]
        # All ranks share "main", which only `forward` runs on all of them.
        is_main = head == "main"
        logits = (
            self._executor.forward(batch) if is_main else run_whole(self._executor, head, batch)
        )
        found = {own: _top_guesses(row, width) for own, row in zip(sequences, logits, strict=True)}
        return [found[node.sequence] for node in nodes]


def _top_guesses(logits: F32, count: int) -> list[Guess]:
    """The likeliest tokens of one row of logits, best first, with their probabilities."""
    if not np.isfinite(largest := logits.max()):
        return []
    odds = np.exp(logits - largest)
    best = np.argpartition(-logits, min(count, len(logits)) - 1)[:count]
    ranked, total = best[np.lexsort((best, -logits[best]))], odds.sum()
    return [Guess(int(token), float(odds[token] / total)) for token in ranked]
