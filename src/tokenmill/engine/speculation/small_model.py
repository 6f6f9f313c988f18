"""Speculative decoding (arXiv:2211.17192) with a smaller model of the same vocabulary."""

import math
from abc import abstractmethod
from collections.abc import Sequence as Items
from dataclasses import replace

import numpy as np

from tokenmill.contracts.backend import Executor
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.sampling import ADJUSTMENT, INVALID_LOGITS, ROW_PARAMS, SamplingMetadata
from tokenmill.engine.speculation.draft_cache import DraftKVCache, Run
from tokenmill.engine.speculation.drafter import Drafter, Guess
from tokenmill.ir.arrays import indices
from tokenmill.ir.plan import ModelPlan
from tokenmill.scheduler.draft_tree import DraftNode
from tokenmill.scheduler.scheduler import SchedulerLimits
from tokenmill.scheduler.sequence import Sequence


def likeliest_tokens(executor: Executor, batch: Batch, count: int, below: int) -> list[list[Guess]]:
    """Run a batch, and return the `count` likeliest tokens of each output row.

    Tokens from `below` on are left out, since models pad their vocabularies to different sizes.
    """
    params = np.zeros(len(batch.out_rows), ROW_PARAMS)
    params["given_token"], params["top_p"] = -1, 1
    params["top_logprobs"] = 0 if count == 1 else count
    sampled = executor.step(batch, SamplingMetadata(params, np.zeros(0, ADJUSTMENT)))
    guesses = []
    for chosen, *likeliest in sampled.tolist():
        scored = [] if chosen[0] == INVALID_LOGITS else likeliest or [chosen]
        guesses.append([Guess(t, math.exp(logprob)) for t, logprob in scored if 0 <= t < below])
    return guesses


class CachingDrafter(Drafter):
    """A model with a KV cache of its own, which must read a sequence before it can guess."""

    _executor: Executor
    _cache: DraftKVCache

    def lag(self, sequence: Sequence) -> int:
        return self._cache.lag(sequence)

    def catch_up(self, sequence: Sequence, most_tokens: int) -> int:
        if (run := self._cache.catch_up_run(sequence, most_tokens, sequence.computed)) is None:
            return 0
        self._prefill(run)
        return len(run.tokens)

    def _prefill(self, run: Run) -> None:
        """Store the run's keys and values, and compute no logits."""
        self._executor.forward(replace(self._batch([run]), out_rows=indices([])))

    @abstractmethod
    def _batch(self, runs: Items[Run]) -> Batch:
        """The model's input for the runs."""


class SmallModelDrafter(CachingDrafter):
    def __init__(
        self, executor: Executor, plan: ModelPlan, target: ModelPlan, limits: SchedulerLimits
    ) -> None:
        self._executor = executor
        self._plan = plan
        self._target = target
        self._cache = DraftKVCache(limits, len(plan.state))

    def guess(self, nodes: Items[DraftNode], width: int) -> list[list[Guess]]:
        fitting = [node for node in nodes if node.position < self._plan.context_window]
        if not (runs := self._cache.runs(fitting)):
            return [[] for _ in nodes]
        batch = self._batch(runs)
        guesses = likeliest_tokens(self._executor, batch, width, self._target.vocabulary_size)
        found = {run.node: own for run, own in zip(runs, guesses, strict=True) if run.gives_guess}
        return [found.get(node, []) for node in nodes]

    def lag(self, sequence: Sequence) -> int:
        fits = sequence.computed < self._plan.context_window
        return super().lag(sequence) if fits else 0

    def _batch(self, runs: Items[Run]) -> Batch:
        # What it cannot embed, such as the rows of an image, becomes token 0.
        known = range(self._plan.vocabulary_size)
        tokens = [token if token in known else 0 for run in runs for token in run.tokens]
        return self._cache.batch(runs, tokens)
