"""Turns plans into the executor's input, and keeps the steps that are in flight."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import numpy as np

from tokenmill.contracts.backend import AsyncExecutor, Executor, StepResult
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import StepError
from tokenmill.contracts.sampling import ADJUSTMENT, NO_MASKS, ROW_PARAMS, SamplingMetadata
from tokenmill.engine.choice import Choice, RowSampling, ScoredRow, scoring
from tokenmill.engine.encoder import run_whole
from tokenmill.engine.picture_inputs import with_axis_positions, with_deepstack
from tokenmill.engine.speculation.speculator import Draft, Speculator
from tokenmill.ir.arrays import indices
from tokenmill.scheduler.batch_tables import BatchTable
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import StepPlan, Work

_NO_ADJUSTMENTS = np.zeros(0, ADJUSTMENT)
# Prompt lookup needs a sequence's last token, which a chained row lacks. So steps are chained only
# after a few steps without drafts, and the chain is broken at intervals to try lookup again.
_DRAFTLESS_STEPS_TO_CHAIN = 3
_STEPS_BETWEEN_LOOKUPS = 8


@dataclass
class Step:
    """A submitted plan. Collecting it fills in `samples`."""

    plan: StepPlan
    drafts: list[Draft]
    start: float
    """When its planning began, by `time.monotonic`."""
    seconds: float = 0.0
    """Spent computing, without drafting and without the waits behind other steps."""
    samples: list[tuple[Work, list[ScoredRow]]] = field(default_factory=list)
    """For each work, the samples of its output rows, and then those of its draft."""
    error: StepError | None = None
    """Set if the sampler, or a drafter that reads hidden states, has found no memory."""


@dataclass
class _Run:
    """The part of a step that goes through the main program."""

    works: list[Work]
    batch: Batch
    wait: Callable[[], StepResult]
    late_sampling: Future[SamplingMetadata] | None = None


class StepQueue:
    """The steps that were submitted and not yet collected, in that order.

    A plain `Executor` runs a step as it is submitted. An `AsyncExecutor` has one in flight for each
    of its stages, or two if it chains steps.
    """

    def __init__(
        self,
        executor: Executor,
        choices: Mapping[Sequence, Choice],
        speculator: Speculator | None,
        groups: int,
    ) -> None:
        """`groups` is the number of the model's state groups."""
        self._executor = executor
        self._async = executor if isinstance(executor, AsyncExecutor) else None
        self._choices = choices
        self._speculator = speculator
        self._tables = [BatchTable() for _ in range(groups)]
        # A step that only stores an encoder's output has no run.
        self._steps: deque[tuple[Step, _Run | None]] = deque()
        self.stages = 1 if self._async is None else self._async.depth
        can_chain = self._async is not None and self._async.chains_steps and self.stages == 1
        self._can_chain = can_chain and (speculator is None or speculator.only_looks_up)
        self._steps_without_drafts = 0

    @property
    def depth(self) -> int:
        """How many steps in flight keep the executor busy."""
        return 2 if self._chains else self.stages

    @property
    def _chains(self) -> bool:
        """Whether the next step may take tokens from the newest, whose drafts would forbid it."""
        if self._speculator is None:
            return self._can_chain
        steps = self._steps_without_drafts
        is_lookup_due = steps < _DRAFTLESS_STEPS_TO_CHAIN or steps % _STEPS_BETWEEN_LOOKUPS == 0
        return self._can_chain and not is_lookup_due

    @property
    def awaits_sampling(self) -> StepPlan | None:
        """The newest plan in flight, if it has chained rows."""
        if not self._steps:
            return None
        step, run = self._steps[-1]
        return None if run is None or run.late_sampling is None else step.plan

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def chain_to(self) -> StepPlan | None:
        """The newest plan in flight, if the next one may take tokens from it."""
        return self._steps[-1][0].plan if self._chains and self._steps else None

    def submit(self, plan: StepPlan, scheduler: Scheduler, start: float) -> None:
        """Add drafts to the plan, and start it."""
        drafts = []
        if self._speculator is not None and self.chain_to is None:
            drafts = self._speculator.draft(plan, scheduler, self._draft_room)
        has_drafts = any(draft.work.draft for draft in drafts)
        step, main = Step(plan, drafts, start), plan
        sources = [work for work in plan.work if work.start < work.sequence.source_length]
        if sources:
            began = time.monotonic()
            run_whole(self._executor, "source", self._batch(StepPlan(sources, plan.copies)))
            step.seconds = time.monotonic() - began
            main = StepPlan([work for work in plan.work if work not in sources])
        self._steps.append((step, self._start(main) if main.work else None))
        self._steps_without_drafts = 0 if has_drafts else self._steps_without_drafts + 1

    def send_sampling(self) -> None:
        """Tell the newest step how to sample, once the tokens of its chained rows are known."""
        _, run = self._steps[-1]
        if run is not None and run.late_sampling is not None:
            run.late_sampling.set_result(self._sampling(run.works))

    def collect(self) -> Step:
        """Wait for the oldest step."""
        step, run = self._steps.popleft()
        if run is None:
            return step
        try:
            result = run.wait()
        except StepError as error:
            step.error = StepError(str(error))  # The traceback would hold the step's memory.
            return step
        rows, start = result.records.tolist(), 0
        for work in run.works:
            end = start + len(work.outputs) + len(work.draft)
            step.samples.append((work, rows[start:end]))
            start = end
        step.seconds += result.seconds
        self.show_drafters(step, run.batch)
        return step

    def show_drafters(self, step: Step, batch: Batch) -> None:
        """Let the drafters read the hidden states of the batch that has just run."""
        if self._speculator is not None:
            try:
                for drafter in self._speculator.drafters:
                    drafter.observe(batch)
            except StepError as error:
                step.error = error

    def lasting_batch(self, plan: StepPlan) -> Batch:
        """The plan's batch, which stays valid while others are made."""
        return _with_own_tables(self._batch(plan))

    def _draft_room(self, work: Work) -> int:
        return self._choices[work.sequence].draft_room(work)

    def _start(self, plan: StepPlan) -> _Run:
        if self._async is None:
            began = time.monotonic()
            sampling, batch = self._sampling(plan.work), self._batch(plan)
            result = StepResult(self._executor.step(batch, sampling), time.monotonic() - began)
            return _Run(plan.work, batch, lambda: result)
        future: Future[SamplingMetadata] = Future()
        is_late = any(work.token_source is not None for work in plan.work)
        if not is_late:
            future.set_result(self._sampling(plan.work))
        batch = self._batch(plan)
        return _Run(
            plan.work, batch, self._async.submit(batch, future), future if is_late else None
        )

    def _sampling(self, works: Iterable[Work]) -> SamplingMetadata:
        """How to sample each output row. It cuts drafts short, so it comes before their batch."""
        rows: list[RowSampling] = []
        for work in works:
            if work.sequence.finished:  # It has ended since the submit, so no token is wanted.
                rows += [scoring(position, 0, 0) for position in work.outputs]
                continue
            choice = self._choices[work.sequence]
            for position in work.outputs:
                rows.append(choice.sampling_at(position))
            if work.draft:
                possible = choice.draft_sampling(work.draft)
                work.draft[:] = possible
                rows += possible.values()
        return _sampling_metadata(rows)

    def _batch(self, plan: StepPlan) -> Batch:
        """The plan's batch, with what the scheduler does not know: encoder outputs and adapters."""
        batch, choices = plan.batch(self._tables), self._choices
        if self._async is not None:  # It may read them while the next batch is made.
            batch = _with_own_tables(batch)
        own = [choices[work.sequence] for work in plan.work]
        if not [one for one in own if one.attached is not None or one.adapter is not None]:
            return batch
        # The choice of each of the batch's sequences, of which a tree of drafts has several.
        own = [choices[work.sequence] for work in plan.work for _ in range(1 + len(work.forks))]
        counts = np.diff(batch.row_starts)
        source_lens = np.minimum(
            batch.past_lens, indices([choice.prompt.source_length for choice in own])
        )
        features = [
            rows
            for work in plan.work
            if (outputs := choices[work.sequence].attached) is not None
            for rows in outputs.between(work.start, work.end)
        ]
        adapters = indices([-1 if choice.adapter is None else choice.adapter for choice in own])
        batch = replace(
            batch,
            positions=batch.positions - source_lens.repeat(counts),
            features=np.concatenate(features) if features else None,
            adapters=adapters.repeat(counts),
            source_lens=source_lens,
        )
        attached = [choice.attached for choice in own]
        batch = with_axis_positions(
            batch, [one.axis_positions if one else None for one in attached]
        )
        return with_deepstack(batch, max(one.deepstack_width if one else 0 for one in attached))


def _with_own_tables(batch: Batch) -> Batch:
    return replace(batch, block_tables=tuple(own.copy() for own in batch.block_tables))


def _sampling_metadata(rows: list[RowSampling]) -> SamplingMetadata:
    adjustments = [row[1] for row in rows if row[1] is not None]
    masks = [row[2] for row in rows if row[2] is not None]
    return SamplingMetadata(
        np.frombuffer(bytearray().join([row[0] for row in rows]), ROW_PARAMS),
        np.concatenate(adjustments) if adjustments else _NO_ADJUSTMENTS,
        np.array(masks) if masks else NO_MASKS,
    )
