"""Guesses by heads that read the target's hidden states; models/heads.py has their programs."""

from collections.abc import Sequence as Items
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.backend import NativeExecutor
from tokenmill.contracts.batch import F32, I32, PAGE_TOKENS, Batch, indices, loose_rows
from tokenmill.engine.encoder import run_whole
from tokenmill.engine.speculation.drafter import Guess
from tokenmill.engine.speculation.shadow import Run, ShadowCache, lending_group
from tokenmill.engine.speculation.small_model import likeliest_tokens
from tokenmill.ir.plan import ModelPlan
from tokenmill.quant.formats import numpy_type
from tokenmill.scheduler.scheduler import SchedulerLimits
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import Work


def state_page_bytes(width: int) -> int:
    return 2 * PAGE_TOKENS * width


class HiddenStates:
    """The target's state at each cached token, kept by page so that a cached prefix has them."""

    def __init__(self, limits: SchedulerLimits, width: int) -> None:
        self.group = lending_group(limits)
        shape = (limits.groups[self.group].pages, PAGE_TOKENS, width)
        self._pages = np.zeros(shape, np.uint16).view(numpy_type("bf16"))

    def store(self, batch: Batch, states: F32) -> None:
        for group, source, target in batch.copies.tolist():
            if group == self.group:
                self._pages[target] = self._pages[source]
        sequences = np.arange(len(batch.past_lens)).repeat(np.diff(batch.row_starts))
        places = np.arange(len(states)) + (batch.past_lens - batch.row_starts[:-1])[sequences]
        pages = batch.page_tables[self.group][sequences, places // PAGE_TOKENS]
        self._pages[pages, places % PAGE_TOKENS] = states

    def read(self, pages: list[int], start: int, count: int) -> F32:
        places = range(start, start + count)
        own = [pages[place // PAGE_TOKENS] for place in places]
        states: F32 = self._pages[own, indices(places) % PAGE_TOKENS].astype(np.float32)
        return states


class EagleDrafter:
    """At each place the head takes that token's embedding, and the state of the one before."""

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
        self._cache = ShadowCache(limits, len(plan.state), first_place=1)
        self._states = HiddenStates(limits, plan.programs["embed"].result.width)
        # Within a draft, the head's own output stands in for the target's state.
        self._outputs: WeakKeyDictionary[Sequence, F32] = WeakKeyDictionary()

    def observe(self, batch: Batch) -> None:
        states = self._target.tapped(batch)
        if self._fuses:
            states = run_whole(self._executor, "fuse", loose_rows(states))
        self._states.store(batch, states)

    def guess(self, works: Items[Work]) -> list[Guess | None]:
        runs = self._cache.runs(works)
        tokens = indices([max(token, 0) for run in runs for token in run.tokens])
        embedded = run_whole(self._executor, "embed", loose_rows(tokens))
        features = np.hstack([embedded, np.vstack(list(map(self._earlier_states, runs)))])
        batch = self._cache.batch(runs, list(range(-1, -1 - len(tokens), -1)))
        batch = replace(batch, features=features)
        guesses = likeliest_tokens(self._executor, batch, len(self._target_tokens))
        for run, output in zip(runs, self._executor.tapped(batch), strict=True):
            self._outputs[run.work.sequence] = output
        return [
            guess._replace(token=int(self._target_tokens[guess.token]))
            if guess is not None and run.gives_guess
            else None
            for run, guess in zip(runs, guesses, strict=True)
        ]

    def _earlier_states(self, run: Run) -> NDArray[np.float32]:
        if run.work.draft:
            return self._outputs[run.work.sequence]
        return self._states.read(run.pages, run.past - 1, len(run.tokens))


class MedusaDrafter:
    """Head n guesses the draft's token n, from the state that gave the last real token."""

    def __init__(
        self,
        executor: NativeExecutor,
        plan: ModelPlan,
        target: NativeExecutor,
        limits: SchedulerLimits,
        heads: int,
    ) -> None:
        self._executor = executor
        self._vocabulary_size = plan.vocabulary_size
        self._target = target
        self._heads = heads
        self._states = HiddenStates(limits, plan.programs["main"].ops[0].out.width)

    def observe(self, batch: Batch) -> None:
        self._states.store(batch, self._target.tapped(batch))

    def guess(self, works: Items[Work]) -> list[Guess | None]:
        if len(works[0].draft) >= self._heads:  # The drafts of a round are equally long.
            return [None] * len(works)
        group = self._states.group
        states = [
            self._states.read(w.sequence.holdings[group].pages, w.start - 1, 1) for w in works
        ]
        heads = indices([len(work.draft) for work in works])
        batch = replace(loose_rows(np.vstack(states)), adapters=heads)
        return likeliest_tokens(self._executor, batch, self._vocabulary_size)
