"""The steps that were submitted and not yet collected. Only a pipeline has more than one."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.contracts.backend import Executor, PipelinedExecutor, StepResult
from tokenmill.contracts.errors import StepError
from tokenmill.engine.choice import Choice, ScoredRow
from tokenmill.engine.speculation.speculator import Draft, Speculator
from tokenmill.engine.steps import PreparedStep, prepare_step
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import StepPlan, Work


@dataclass
class CollectedStep:
    plan: StepPlan
    drafts: list[Draft]
    start: float
    seconds: float
    """Spent computing, without drafting and without the waits behind other steps."""
    samples: list[tuple[Work, list[ScoredRow]]]
    error: StepError | None = None
    """A drafter's, which has found no memory for the step's hidden states."""


class _Submitted(NamedTuple):
    step: CollectedStep
    running: tuple[PreparedStep, Callable[[], StepResult]] | None
    """None where the plan only stores an encoder's output, which is done at once."""


class StepQueue:
    """Steps are collected in the order in which they were submitted."""

    def __init__(
        self, executor: Executor, choices: Mapping[Sequence, Choice], speculator: Speculator | None
    ) -> None:
        self._executor = executor
        self._pipeline = executor if isinstance(executor, PipelinedExecutor) else None
        self._choices = choices
        self._speculator = speculator
        self._steps: deque[_Submitted] = deque()
        self.depth = 1 if self._pipeline is None else self._pipeline.depth
        """How many steps in flight keep the executor busy."""

    def __len__(self) -> int:
        return len(self._steps)

    def submit(self, plan: StepPlan, scheduler: Scheduler, start: float) -> None:
        """Add drafts to the plan, and start it."""
        drafts = []
        if self._speculator is not None:
            drafts = self._speculator.draft(plan, scheduler, self._draft_room)
        drafted = time.monotonic()
        prepared = prepare_step(self._executor, plan, self._choices)
        seconds = time.monotonic() - drafted
        running = None if prepared is None else (prepared, self._start(prepared))
        self._steps.append(_Submitted(CollectedStep(plan, drafts, start, seconds, []), running))

    def collect(self) -> CollectedStep:
        """Wait for the oldest step."""
        step, running = self._steps.popleft()
        if running is not None:
            prepared, wait = running
            result = wait()
            step.samples = prepared.samples(result.records)
            step.seconds += result.seconds
            if self._speculator is not None:
                try:
                    self._speculator.drafter.observe(prepared.batch)
                except StepError as error:
                    step.error = error
        return step

    def _draft_room(self, work: Work) -> int:
        return self._choices[work.sequence].draft_room(work)

    def _start(self, step: PreparedStep) -> Callable[[], StepResult]:
        if self._pipeline is not None:
            return self._pipeline.submit(step.batch, step.how)
        start = time.monotonic()
        result = StepResult(self._executor.step(step.batch, step.how), time.monotonic() - start)
        return lambda: result
