"""Guesses by heads that read the target's hidden states; models/heads.py has their programs."""

from collections.abc import Sequence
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
from tokenmill.scheduler.draft_tree import DraftNode
from tokenmill.scheduler.scheduler import SchedulerLimits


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
        if batch.extra_pages is not None:
            extra = batch.extra_pages[self.group]
            rows, _ = np.nonzero(extra >= 0)
            self._pages[extra[extra >= 0], places[rows] % PAGE_TOKENS] = states[rows]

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
        self._outputs: WeakKeyDictionary[DraftNode, F32] = WeakKeyDictionary()

    def observe(self, batch: Batch) -> None:
        states = self._target.tapped(batch)
        if self._fuses:
            states = run_whole(self._executor, "fuse", loose_rows(states))
        self._states.store(batch, states)

    def guess(self, nodes: Sequence[DraftNode], width: int) -> list[list[Guess]]:
        runs = self._cache.runs(nodes)
        tokens = indices([max(token, 0) for run in runs for token in run.tokens])
        embedded = run_whole(self._executor, "embed", loose_rows(tokens))
        features = np.hstack([embedded, np.vstack(list(map(self._earlier_states, runs)))])
        batch = self._cache.batch(runs, list(range(-1, -1 - len(tokens), -1)))
        batch = replace(batch, features=features)
        guesses = likeliest_tokens(self._executor, batch, width, len(self._target_tokens))
        for run, output in zip(runs, self._executor.tapped(batch), strict=True):
            self._outputs[run.node] = output
        return [
            [Guess(int(self._target_tokens[token]), confidence) for token, confidence in own]
            if run.gives_guess
            else []
            for run, own in zip(runs, guesses, strict=True)
        ]

    def _earlier_states(self, run: Run) -> NDArray[np.float32]:
        if run.node.parent is not None:
            return self._outputs[run.node.parent]
        return self._states.read(run.pages, run.past - 1, len(run.tokens))


class MedusaDrafter:
    """Head n guesses what follows any node at depth n, from the state that gave the root."""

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

    def guess(self, nodes: Sequence[DraftNode], width: int) -> list[list[Guess]]:
        depth = len(nodes[0].guessed_tokens())
        if depth >= self._heads:
            return [[] for _ in nodes]
        sequences = list(dict.fromkeys(node.sequence for node in nodes))
        states = [
            self._states.read(own.holdings[self._states.group].pages, len(own.tokens) - 2, 1)
            for own in sequences
        ]
        batch = replace(loose_rows(np.vstack(states)), adapters=indices([depth] * len(states)))
        guesses = likeliest_tokens(self._executor, batch, width, self._vocabulary_size)
        found = dict(zip(sequences, guesses, strict=True))
        return [found[node.sequence] for node in nodes]
