"""Runs batches on a torch device."""

import contextlib
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from tokenmill.backends.batch_slices import middle_row, rows_of
from tokenmill.backends.named_inputs import optional_inputs, with_default_inputs
from tokenmill.backends.torch.fusion import Fusions, fusions_of
from tokenmill.backends.torch.host_experts import HostExperts
from tokenmill.backends.torch.inputs import Inputs
from tokenmill.backends.torch.plain import PlainRun
from tokenmill.backends.torch.replay import Replayer
from tokenmill.backends.torch.run import Model, SumOverRanks
from tokenmill.backends.torch.sampling import Sampled, sample
from tokenmill.backends.torch.state import StatePages
from tokenmill.backends.torch.target import Target, out_of_memory_as
from tokenmill.backends.torch.warm_up import blank_batch, sampling_variants, whole_inputs
from tokenmill.backends.torch.weights import DeviceWeights
from tokenmill.contracts.backend import Capacity, RunExperts, StepResult
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import EngineDeadError, StepError
from tokenmill.contracts.sampling import Records, SamplingMetadata
from tokenmill.ir.arrays import F32
from tokenmill.ir.plan import ModelPlan

_NO_MEMORY = "The device ran out of memory. A lower gpu_memory_utilization leaves more for steps."


@dataclass(frozen=True)
class _Programs:
    """Starts runs of a plan's programs.

    It is separate from the executor, since a reference cycle would delay freeing the GPU's memory.
    """

    model: Model
    plan: ModelPlan
    fusions: dict[str, Fusions]

    def start(self, program: str, inputs: Inputs) -> PlainRun:
        traced = self.plan.programs[program]
        if not self.model.target.uses_triton:
            return PlainRun(self.model, inputs, traced)
        from tokenmill.backends.torch.fast import FastRun

        return FastRun(self.model, inputs, traced, fusions=self.fusions[program])


class _Stopwatch:
    """Times work on the device's own clock, which leaves out the wait behind earlier steps."""

    def __init__(self, target: Target) -> None:
        self._is_cuda = target.is_cuda
        self._began = time.monotonic()
        self._events: list[torch.cuda.Event] = []
        self.mark()

    def mark(self) -> None:
        if self._is_cuda:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()

    def seconds(self) -> float:
        """Waits for the work before the last mark."""
        if not self._is_cuda:
            return time.monotonic() - self._began
        self._events[-1].synchronize()
        return float(self._events[0].elapsed_time(self._events[-1])) / 1000


class TorchExecutor:
    """An `AsyncExecutor` too, since a GPU runs its launches in order while the host goes on."""

    depth = 1

    def __init__(
        self,
        target: Target,
        plan: ModelPlan,
        weights: DeviceWeights,
        capacity: Capacity,
        rank: int = 0,
        all_reduce: SumOverRanks | None = None,
        run_experts: RunExperts | None = None,
    ) -> None:
        spares = int(target.replays)  # For the rows that only pad.
        state = [
            StatePages(group, pages + spares, target.device)
            for group, pages in zip(plan.state, capacity.pages, strict=True)
        ]
        self._plan = plan
        self._target = target
        fusions = {name: fusions_of(own) for name, own in plan.programs.items()}
        experts = None if run_experts is None else HostExperts(run_experts, target, capacity.rows)
        self._model = Model(target, weights, state, rank, all_reduce, experts)
        self._programs = _Programs(self._model, plan, fusions)
        self._outputs: list[torch.Tensor] = []
        self._capacity = capacity
        self._optional_inputs = {name: optional_inputs(own) for name, own in plan.programs.items()}
        self._replayer: Replayer | None = None
        if target.replays and "main" in plan.programs:
            self._replayer = Replayer(plan, capacity, target, partial(self._programs.start, "main"))
        # With experts on the CPU, a submit lasts for most of its step, so nothing would overlap.
        self.chains_steps = self._replayer is not None and experts is None

    def warm_up(self) -> None:
        """Compile every kernel and capture every usual graph, so that no request waits for that."""
        assert self._target.replays, "it writes to the spare pages"
        # Other ranks may still be loading.
        all_reduce, self._model.all_reduce = self._model.all_reduce, lambda x: None
        try:
            for name, batch in whole_inputs(self._plan, self._capacity):
                self._programs.start(name, Inputs.of(batch, self._target)).finish()
            if self._replayer is None:
                return
            for shape in self._replayer.padding.usual_shapes():
                batch = blank_batch(self._plan, self._capacity, shape)
                logits, *_ = self._replayer.run(batch, shape)
        finally:
            self._model.all_reduce = all_reduce
        if self._plan.programs["main"].result.rows == "outputs":
            for sampling in sampling_variants(logits.shape[1], self._capacity):
                blank = logits.new_zeros((len(sampling.params), logits.shape[1]))
                sample(blank, sampling, self._target).records()

    def forward(self, batch: Batch) -> F32:
        with self._target.current():
            return _to_host(self._logits(batch))

    def step(self, batch: Batch, sampling: SamplingMetadata) -> Records:
        known: Future[SamplingMetadata] = Future()
        known.set_result(sampling)
        return self.submit(batch, known)().records

    def submit(self, batch: Batch, sampling: Future[SamplingMetadata]) -> Callable[[], StepResult]:
        with self._target.current():
            stopwatch = _Stopwatch(self._target)
            logits = self._logits(batch)
        sampled: Future[Sampled | None] = Future()

        def start_sampling(known: Future[SamplingMetadata]) -> None:
            try:
                with self._target.current():
                    own = self._sample(logits, known.result())
                    stopwatch.mark()
                sampled.set_result(own)
            except Exception as error:  # A future only logs what its callbacks raise.
                sampled.set_exception(error)

        def collect() -> StepResult:
            own = sampled.result(timeout=0)
            records = sampling.result().empty_result() if own is None else own.records()
            return StepResult(records, stopwatch.seconds())

        sampling.add_done_callback(start_sampling)
        return collect

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        batch = with_default_inputs(batch, self._optional_inputs[program])
        with self._target.current(), out_of_memory_as(StepError, _NO_MEMORY):
            run = self._programs.start(program, Inputs.of(batch, self._target))
        steps, is_done = run.steps(), False
        while not is_done:
            deadline = time.monotonic() + seconds
            with self._target.current(), out_of_memory_as(StepError, _NO_MEMORY):
                is_done = all(time.monotonic() < deadline for _ in steps)
            if not is_done:
                yield
        with out_of_memory_as(StepError, _NO_MEMORY):
            return _to_host(run.read(run.program.result))

    def tapped(self, batch: Batch) -> F32:
        return _to_host(torch.cat(self._outputs[1:], dim=1))

    def export_page(self, group: int, page: int) -> memoryview:
        return memoryview(self._model.state[group].pages[page].to("cpu", copy=True).numpy())

    def import_page(self, group: int, page: int, data: memoryview) -> None:
        self._model.state[group].pages[page] = self._target.upload(np.frombuffer(data, np.uint8))

    def _sample(self, logits: torch.Tensor, sampling: SamplingMetadata) -> Sampled | None:
        if not len(sampling.params):
            if self._target.device.type == "mps":  # Without events, only waiting times a step.
                torch.mps.synchronize()
            return None
        with out_of_memory_as(StepError, _NO_MEMORY):
            sampled = sample(logits, sampling, self._target)
        if self._replayer is not None:
            self._replayer.keep_sampled(sampled.tokens)
        return sampled

    def _logits(self, batch: Batch) -> torch.Tensor:
        for group, source, target in batch.copies.tolist():
            pages = self._model.state[group].pages
            pages[target] = pages[source]
        self._outputs = []
        self._outputs = self._within_memory(batch)
        return self._outputs[0]

    def _within_memory(self, batch: Batch) -> list[torch.Tensor]:
        """A batch that does not fit is run in halves. Storing keys twice does no harm."""
        # Other ranks would be left in the middle of it.
        failure = StepError if self._model.all_reduce is None else EngineDeadError
        with contextlib.suppress(StepError), out_of_memory_as(failure, _NO_MEMORY):
            return self._outputs_of(batch)
        batch = self._unchained(batch)
        rows, middle = len(batch.tokens), middle_row(batch, self._plan.programs["main"])
        if middle is None or any(group.kind == "recurrent" for group in self._plan.state):
            raise StepError(_NO_MEMORY)
        halves = [
            [output.clone() for output in self._within_memory(rows_of(batch, *span))]
            for span in ((0, middle), (middle, rows))
        ]
        return [torch.cat(pair) for pair in zip(*halves, strict=True)]

    def _outputs_of(self, batch: Batch) -> list[torch.Tensor]:
        if self._replayer is not None and (shape := self._replayer.padding.shape_of(batch)):
            return self._replayer.run(batch, shape)
        batch = with_default_inputs(self._unchained(batch), self._optional_inputs["main"])
        return self._programs.start("main", Inputs.of(batch, self._target)).finish()

    def _unchained(self, batch: Batch) -> Batch:
        return batch if self._replayer is None else self._replayer.unchained(batch)


def _to_host(tensor: torch.Tensor) -> F32:
    values: F32 = tensor.contiguous().cpu().numpy()
    return values
