"""Makes a GPU and the CPU look like one back end, for a model that is split between them."""

from collections.abc import Generator
from dataclasses import replace
from itertools import accumulate

import numpy as np

from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.cpu.experts import CpuExperts
from tokenmill.contracts.backend import (
    Backend,
    Capacity,
    Footprint,
    HostExpertsBackend,
    NativeExecutor,
    WeightSource,
)
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.sampling import Records, SamplingMetadata
from tokenmill.ir.arrays import F32
from tokenmill.ir.ops import Program
from tokenmill.ir.ops.input import inputs_of
from tokenmill.ir.plan import ModelPlan
from tokenmill.parallel.split import Split, Splitter
from tokenmill.parallel.stages import hidden_state_name, with_every_row


class SplitBackend:
    """A back end for the one plan that `splitter` has. Sizes are the GPU's."""

    def __init__(self, gpu: Backend, cpu: CpuBackend, splitter: Splitter, split: Split) -> None:
        self._gpu, self._cpu = gpu, cpu
        self._gpu_plan, self._cpu_plan = splitter.gpu_plan(split), splitter.cpu_plan(split)
        self._cut, self._mixtures = splitter.cut(split), splitter.cpu_mixtures(split)
        self.split = split
        self.description = (
            f"{gpu.description}, with {splitter.describe(split)} on {cpu.description}"
        )
        self.kernels = gpu.kernels
        self.has_own_memory = gpu.has_own_memory
        self.is_software = gpu.is_software

    @property
    def arithmetic(self) -> str:
        return repr((self._cut, len(self._mixtures), self._gpu.arithmetic, self._cpu.arithmetic))

    def available_memory(self) -> int:
        return self._gpu.available_memory()

    def refusal(self, plan: ModelPlan) -> str | None:
        return self._gpu.refusal(self._gpu_plan) or self._cpu.refusal(self._cpu_plan)

    def gpu_footprint(self, weights: WeightSource, capacity: Capacity) -> Footprint:
        return self._gpu.footprint(self._gpu_plan, weights, capacity)

    def footprint(self, plan: ModelPlan, weights: WeightSource, capacity: Capacity) -> Footprint:
        gpu = self.gpu_footprint(weights, capacity)
        cpu = self._cpu.footprint(self._cpu_plan, weights, self._cpu_capacity(capacity))
        # The copies in which values cross between the two.
        widths = [value.width for value in inputs_of(self._gpu_plan.programs["main"]).values()]
        widths += {op.x.width + op.out.width + 2 * op.top_k for op in self._mixtures}
        cpu = replace(
            cpu,
            buffers=cpu.buffers + 4 * capacity.rows * sum(widths),
            pages=cpu.pages or (0,) * len(plan.state),
        )
        if self.has_own_memory:
            return replace(gpu, host=cpu)
        return replace(
            cpu,
            weights=gpu.weights + cpu.weights,
            buffers=gpu.buffers + cpu.buffers,
            pages=tuple(map(sum, zip(gpu.pages, cpu.pages, strict=True))),
            most_inferred_state=gpu.most_inferred_state,
        )

    def load(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity, peers: object = None
    ) -> NativeExecutor:
        cpu = self._cpu.load(self._cpu_plan, weights, self._cpu_capacity(capacity))
        if self._mixtures:
            assert isinstance(self._gpu, HostExpertsBackend)
            experts = CpuExperts(cpu, self._mixtures)
            gpu = self._gpu.load_with_host_experts(self._gpu_plan, weights, capacity, experts)
        else:
            gpu = self._gpu.load(self._gpu_plan, weights, capacity)
        if not self._cut:
            return gpu
        return _LayersExecutor(plan, self._cut, cpu, self._cpu_plan, gpu, self._gpu_plan)

    def _cpu_capacity(self, capacity: Capacity) -> Capacity:
        """The CPU gives a result for every row. `input_rows` sizes the program of the experts."""
        return replace(
            capacity,
            out_rows=capacity.rows,
            pages=capacity.pages if self._cut else (),
            input_rows=max(capacity.rows, capacity.input_rows if self._cut else 0),
        )


class _LayersExecutor:
    """Runs the first layers on the CPU, and then the others on the GPU."""

    def __init__(
        self,
        plan: ModelPlan,
        cut: int,
        cpu: NativeExecutor,
        cpu_plan: ModelPlan,
        gpu: NativeExecutor,
        gpu_plan: ModelPlan,
    ) -> None:
        self._cpu, self._gpu = cpu, gpu
        self._whole, self._first, self._second = (
            own.programs["main"] for own in (plan, cpu_plan, gpu_plan)
        )
        self._hidden = hidden_state_name(plan, (0, cut))
        self._gpu_inputs = inputs_of(self._second)
        self._cpu_page_bytes = [cpu.export_page(n, 0).nbytes for n in range(len(plan.state))]
        self._cpu_taps: dict[str, F32] = {}

    def forward(self, batch: Batch) -> F32:
        return self._gpu.forward(self._after_cpu(batch))

    def step(self, batch: Batch, sampling: SamplingMetadata) -> Records:
        return self._gpu.step(self._after_cpu(batch), sampling)

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        assert program != "main", "only an `InterruptibleExecutor` is asked for that"
        return self._cpu.encode(program, batch, seconds)

    def tapped(self, batch: Batch) -> F32:
        taps = self._cpu_taps | _taps_of(self._gpu, self._second, batch)
        return np.hstack([taps[name] for name in list(self._whole.outputs)[1:]])

    def export_page(self, group: int, page: int) -> memoryview:
        pieces = (own.export_page(group, page) for own in (self._cpu, self._gpu))
        return memoryview(b"".join(pieces))

    def import_page(self, group: int, page: int, data: memoryview) -> None:
        size = self._cpu_page_bytes[group]
        self._cpu.import_page(group, page, data[:size])
        self._gpu.import_page(group, page, data[size:])

    def _after_cpu(self, batch: Batch) -> Batch:
        """Runs the first layers, and gives the batch for the others."""
        every_row = with_every_row(batch)
        hidden = self._cpu.forward(every_row)
        self._cpu_taps = _taps_of(self._cpu, self._first, every_row)
        known = {**batch.inputs, **self._cpu_taps, self._hidden: hidden}
        return replace(batch, inputs={n: known[n] for n in self._gpu_inputs if n in known})


def _taps_of(executor: NativeExecutor, program: Program, batch: Batch) -> dict[str, F32]:
    if not program.taps:
        return {}
    *ends, _ = accumulate(tap.width for tap in program.taps)
    columns = np.hsplit(executor.tapped(batch), ends)
    return dict(zip(list(program.outputs)[1:], columns, strict=True))
