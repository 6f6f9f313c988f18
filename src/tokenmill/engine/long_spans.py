"""Prefills an image whose tokens see each other, without holding up the streams beside it.

Such a span cannot be cut into chunks of tokens, so it is cut into slices of time: its batch pauses
between two operations, and a step runs in each pause.
"""

import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass

from tokenmill.contracts.backend import Executor, InterruptibleExecutor
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import StepError
from tokenmill.engine.steps import Step, StepQueue
from tokenmill.ir.arrays import F32
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import BlockTable
from tokenmill.scheduler.step_plan import StepPlan, Work


@dataclass
class _Run:
    step: Step
    batch: Batch
    slices: Generator[None, None, F32]
    restore: Callable[[], None] | None = None
    """Puts back what a step has overwritten since the last slice."""


@dataclass
class _Span:
    work: Work
    block_tables: list[BlockTable]
    run: _Run | None = None

    @property
    def is_wanted(self) -> bool:
        """Whether its sequence still has its pages, since it neither ended nor was pre-empted."""
        return self.work.sequence.block_tables is self.block_tables


class LongSpans:
    """Runs one span at a time, in the order in which their sequences have reached them."""

    def __init__(self, executor: Executor, steps: StepQueue) -> None:
        self._executor = executor
        self._interruptible = executor if isinstance(executor, InterruptibleExecutor) else None
        self.are_possible = self._interruptible is not None and steps.depth == 1
        self._steps = steps
        self._queue: deque[_Span] = deque()

    def has_work(self) -> bool:
        while self._queue and not self._queue[0].is_wanted:
            self._queue.popleft()
        return bool(self._queue)

    def make_way(self, plan: StepPlan) -> None:
        """Take the plan's long spans, and let the rest of it run. Call it before each submit."""
        for work in plan.long_spans:
            self._queue.append(_Span(work, work.sequence.block_tables))
        if plan.work and self.has_work() and (run := self._queue[0].run) is not None:
            assert self._interruptible is not None
            run.restore = self._interruptible.interrupt("main", plan.rows + plan.spare_rows)

    def advance(self, scheduler: Scheduler, seconds: Callable[[int], float]) -> Step | None:
        """Run one slice, whose `seconds` depend on its priority. Returns a span that has ended."""
        span, start = self._queue[0], time.monotonic()
        if span.run is None:
            plan = StepPlan([span.work], scheduler.take_copies())
            batch = self._steps.lasting_batch(plan)
            slices = self._executor.encode(
                "main", batch, seconds(span.work.sequence.request.priority)
            )
            span.run = _Run(Step(plan, [], start), batch, slices)
        run = span.run
        if run.restore is not None:
            run.restore()
            run.restore = None
        try:
            next(run.slices)
            return None
        except StopIteration:
            self._steps.show_drafters(run.step, run.batch)
        except StepError as error:
            run.step.error = error
        finally:
            run.step.seconds += time.monotonic() - start
        self._queue.popleft()
        return run.step
