"""Runs batches on a torch device."""

import contextlib
import time
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from tokenmill.backends.batch_slices import middle_row, rows_of
from tokenmill.backends.torch import replay
from tokenmill.backends.torch.fusion import Fusions, fusions_of
from tokenmill.backends.torch.inputs import Inputs
from tokenmill.backends.torch.plain import PlainRun
from tokenmill.backends.torch.run import Model, SumOverRanks
from tokenmill.backends.torch.sampling import sample
from tokenmill.backends.torch.state import StatePages
from tokenmill.backends.torch.target import Target, out_of_memory_as
from tokenmill.backends.torch.weights import DeviceWeights
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import EngineDeadError, StepError
from tokenmill.contracts.sampling import Records, SamplingMetadata
from tokenmill.ir.arrays import F32
from tokenmill.ir.ops import Op
from tokenmill.ir.ops.all_gather import AllGather
from tokenmill.ir.ops.all_reduce import AllReduce
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.mean_rows import MeanRows
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.plan import ModelPlan

# Running ahead wastes a step when a prompt or a draft comes next, so it waits for a calm spell.
_CALM_STEPS = 3
# These read the batch on the host, or wait for other ranks.
_NOT_REPLAYED = (Input, MeanRows, AllReduce, AllGather)
_NO_MEMORY = "The device ran out of memory. A lower gpu_memory_utilization leaves more for steps."


@dataclass(frozen=True)
class _Programs:
    """Starts runs of a plan's programs.

    It is apart from the executor, since a cycle through the replayer would keep the memory taken.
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

    def finish(self, program: str, inputs: Inputs) -> list[torch.Tensor]:
        return self.start(program, inputs).finish()


class TorchExecutor:
    def __init__(
        self,
        target: Target,
        plan: ModelPlan,
        weights: DeviceWeights,
        capacity: Capacity,
        rank: int = 0,
        all_reduce: SumOverRanks | None = None,
    ) -> None:
        spares = replay.spare_pages(capacity.out_rows) if target.replays else 0
        state = [
            StatePages(group, pages + spares, target.device)
            for group, pages in zip(plan.state, capacity.pages, strict=True)
        ]
        self._plan = plan
        self._target = target
        self._model = Model(target, weights, state, rank, all_reduce)
        fusions = {name: fusions_of(own, plan.state) for name, own in plan.programs.items()}
        self._programs = _Programs(self._model, plan, fusions)
        self._outputs: list[torch.Tensor] = []
        self._calm_steps = 0
        self._replayer: replay.Replayer | None = None
        can_replay = target.uses_triton and target.replays and "main" in plan.programs
        if can_replay and self._has_fixed_shapes():
            run = partial(self._programs.finish, "main")
            self._replayer = replay.Replayer(self._model, run, capacity)

    def forward(self, batch: Batch) -> F32:
        with self._target.current():
            return _to_host(self._logits(batch))

    def step(self, batch: Batch, sampling: SamplingMetadata) -> Records:
        with self._target.current():
            logits = self._logits(batch)
            if not len(sampling.params):
                _to_host(logits.sum())  # The engine sizes its chunks by the time that a step takes.
                return sampling.empty_result()
            with out_of_memory_as(StepError, _NO_MEMORY):
                sampled = sample(logits, sampling, self._target)
            self._run_ahead(batch, sampled.tokens)
            records = sampled.records()
        if self._replayer is not None:
            self._replayer.note_tokens(records["token"][:, 0].copy())
        return records

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        self._forget()
        run = self._programs.start(program, Inputs.of(batch, self._target))
        steps, is_done = run.steps(), False
        while not is_done:
            deadline = time.monotonic() + seconds
            with self._target.current(), out_of_memory_as(StepError, _NO_MEMORY):
                is_done = all(time.monotonic() < deadline for _ in steps)
            if not is_done:
                yield
        return _to_host(run.read(run.program.result))

    def tapped(self, batch: Batch) -> F32:
        return _to_host(torch.cat(self._outputs[1:], dim=1))

    def export_page(self, group: int, page: int) -> memoryview:
        return memoryview(self._model.state[group].pages[page].to("cpu", copy=True).numpy())

    def import_page(self, group: int, page: int, data: memoryview) -> None:
        self._forget()
        self._model.state[group].pages[page] = self._target.upload(np.frombuffer(data, np.uint8))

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
        rows, middle = len(batch.tokens), middle_row(batch, self._plan.programs["main"])
        if middle is None or any(group.kind == "recurrent" for group in self._plan.state):
            raise StepError(_NO_MEMORY)
        halves = [
            [output.clone() for output in self._within_memory(rows_of(batch, *span))]
            for span in ((0, middle), (middle, rows))
        ]
        return [torch.cat(pair) for pair in zip(*halves, strict=True)]

    def _outputs_of(self, batch: Batch) -> list[torch.Tensor]:
        if self._replayer is None or not replay.is_replayable(batch):
            self._forget()
            return self._programs.finish("main", Inputs.of(batch, self._target))
        rows = replay.by_row(batch)
        logits = self._replayer.take_ahead(rows)
        return self._replayer.run(rows) if logits is None else [logits]

    def _run_ahead(self, batch: Batch, tokens: torch.Tensor) -> None:
        has_draft = len(batch.tokens) > len(batch.past_lens) or batch.extra_pages is not None
        decodes = replay.is_replayable(batch) and not has_draft
        self._calm_steps = self._calm_steps + 1 if decodes else 0
        if self._replayer is None or self._calm_steps < _CALM_STEPS:
            return
        has_room = batch.positions.max() + 1 < self._plan.context_window
        if has_room and not self._plan.programs["main"].taps:
            try:
                self._replayer.run_ahead(batch, tokens)
            except torch.OutOfMemoryError:
                self._calm_steps = 0

    def _forget(self) -> None:
        if self._replayer is not None:
            self._replayer.forget()

    def _has_fixed_shapes(self) -> bool:
        """Whether no operation of the main program looks at the batch on the host."""

        def is_fixed(op: Op) -> bool:
            if isinstance(op, Attention):
                return op.out.source in self._programs.fusions["main"].attentions
            if isinstance(op, MoE):
                return self._model.weights.are_contiguous(op.gate_up, op.down)
            return op.slot is None and not isinstance(op, _NOT_REPLAYED)

        return bool(self._plan.state) and all(map(is_fixed, self._plan.programs["main"].ops))


def _to_host(tensor: torch.Tensor) -> F32:
    values: F32 = tensor.contiguous().cpu().numpy()
    return values
