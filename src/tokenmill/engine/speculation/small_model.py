"""Guesses by a smaller model with the same vocabulary."""

import math
from collections.abc import Sequence

import numpy as np

from tokenmill.contracts.backend import Executor
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.sampling import ADJUSTMENT, RULE, SampleRows
from tokenmill.engine.speculation.drafter import Guess
from tokenmill.engine.speculation.shadow import ShadowCache
from tokenmill.ir.plan import ModelPlan
from tokenmill.scheduler.scheduler import SchedulerLimits
from tokenmill.scheduler.step_plan import Work


def likeliest_tokens(executor: Executor, batch: Batch, below: int) -> list[Guess | None]:
    """For each output row. Models may pad their vocabularies to different sizes."""
    rules = np.zeros(len(batch.out_rows), RULE)
    rules["given_token"], rules["top_p"] = -1, 1
    sampled = executor.step(batch, SampleRows(rules, np.zeros(0, ADJUSTMENT)))
    return [
        Guess(token, math.exp(logprob)) if 0 <= token < below else None
        for token, logprob in sampled[:, 0].tolist()
    ]


class SmallModelDrafter:
    def __init__(
        self, executor: Executor, plan: ModelPlan, target: ModelPlan, limits: SchedulerLimits
    ) -> None:
        self._executor = executor
        self._plan = plan
        self._target = target
        self._cache = ShadowCache(limits, len(plan.state))

    def guess(self, works: Sequence[Work]) -> list[Guess | None]:
        fitting = [w for w in works if w.end + len(w.draft) <= self._plan.context_window]
        if not (runs := self._cache.runs(fitting)):
            return [None] * len(works)
        # What it cannot embed, such as the rows of an image, becomes token 0.
        known = range(self._plan.vocabulary_size)
        tokens = [token if token in known else 0 for run in runs for token in run.tokens]
        batch = self._cache.batch(runs, tokens)
        guesses = likeliest_tokens(self._executor, batch, self._target.vocabulary_size)
        found = {
            run.work.sequence: guess
            for run, guess in zip(runs, guesses, strict=True)
            if run.gives_guess
        }
        return [found.get(work.sequence) for work in works]

    def observe(self, batch: Batch) -> None:
        """It catches up when it is asked for a guess."""
