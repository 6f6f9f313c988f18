"""Guesses by a smaller model with the same vocabulary."""

import math
from collections.abc import Sequence

import numpy as np

from tokenmill.contracts.backend import Executor
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.sampling import ADJUSTMENT, INVALID_LOGITS, RULE, SampleRows
from tokenmill.engine.speculation.drafter import Guess
from tokenmill.engine.speculation.shadow import ShadowCache
from tokenmill.ir.plan import ModelPlan
from tokenmill.scheduler.draft_tree import DraftNode
from tokenmill.scheduler.scheduler import SchedulerLimits


def likeliest_tokens(executor: Executor, batch: Batch, count: int, below: int) -> list[list[Guess]]:
    """For each output row. Models may pad their vocabularies to different sizes."""
    rules = np.zeros(len(batch.out_rows), RULE)
    rules["given_token"], rules["top_p"] = -1, 1
    rules["top_logprobs"] = 0 if count == 1 else count
    sampled = executor.step(batch, SampleRows(rules, np.zeros(0, ADJUSTMENT)))
    guesses = []
    for chosen, *likeliest in sampled.tolist():
        scored = [] if chosen[0] == INVALID_LOGITS else likeliest or [chosen]
        guesses.append([Guess(t, math.exp(logprob)) for t, logprob in scored if 0 <= t < below])
    return guesses


class SmallModelDrafter:
    def __init__(
        self, executor: Executor, plan: ModelPlan, target: ModelPlan, limits: SchedulerLimits
    ) -> None:
        self._executor = executor
        self._plan = plan
        self._target = target
        self._cache = ShadowCache(limits, len(plan.state))

    def guess(self, nodes: Sequence[DraftNode], width: int) -> list[list[Guess]]:
        fitting = [node for node in nodes if node.position < self._plan.context_window]
        if not (runs := self._cache.runs(fitting)):
            return [[] for _ in nodes]
        # What it cannot embed, such as the rows of an image, becomes token 0.
        known = range(self._plan.vocabulary_size)
        tokens = [token if token in known else 0 for run in runs for token in run.tokens]
        batch = self._cache.batch(runs, tokens)
        guesses = likeliest_tokens(self._executor, batch, width, self._target.vocabulary_size)
        found = {run.node: own for run, own in zip(runs, guesses, strict=True) if run.gives_guess}
        return [found.get(node, []) for node in nodes]

    def observe(self, batch: Batch) -> None:
        """It catches up when it is asked for a guess."""
