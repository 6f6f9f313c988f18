"""Runs batches on a model's native programs."""

from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tokenmill.backends.cpu.lowering import Lowering, optimize
from tokenmill.backends.cpu.running import run, sampling
from tokenmill.backends.cpu.state import StatePages
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.contracts.backend import Capacity, Peers
from tokenmill.contracts.batch import F32, Batch
from tokenmill.contracts.sampling import Records, SampleRows
from tokenmill.ir import ops
from tokenmill.ir.passes import assign_buffers
from tokenmill.ir.plan import ModelPlan
from tokenmill.native import _native


@dataclass(frozen=True)
class _Loaded:
    traced: ops.Program
    lowering: Lowering
    native: _native.Program
    result: F32

    def results_of(self, batch: Batch) -> F32:
        return self.result[: len(batch.out_rows)]


class CpuExecutor:
    def __init__(
        self,
        device: _native.Device,
        plan: ModelPlan,
        weights: PackedWeights,
        capacity: Capacity,
        peers: Peers | None = None,
    ) -> None:
        self._state = [StatePages(*pair) for pair in zip(plan.state, capacity.pages, strict=True)]
        ranks = None if peers is None else peers.communicator()
        self._sampler = _native.Sampler(device)
        self._programs: dict[str, _Loaded] = {}
        for name, traced in plan.programs.items():
            program = optimize(traced, weights.parts)
            arrays = Lowering.allocate_buffers(program, *capacity.rows_of(name))
            buffers = assign_buffers(program)
            lowering = Lowering(device, weights, self._state, buffers, arrays, ranks)
            native, result = lowering.lower(program.ops), lowering.view(program.result)
            self._programs[name] = _Loaded(program, lowering, native, result)

    def forward(self, batch: Batch) -> F32:
        main = self._programs["main"]
        self._run_main(batch)
        return main.results_of(batch)

    def step(self, batch: Batch, how: SampleRows) -> Records:
        main, result = self._programs["main"], how.empty_result()
        self._run_main(batch, sampling(self._sampler, main.result, how, result))
        return result

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        loaded, instruction = self._programs[program], 0
        self._copy_pages(batch)
        while instruction := run(loaded.native, batch, instruction, seconds):
            yield
        return loaded.results_of(batch)

    def tapped(self, batch: Batch) -> F32:
        main = self._programs["main"]
        rows = len(batch.tokens if main.traced.taps[0].rows == "tokens" else batch.out_rows)
        return np.hstack([main.lowering.view(tap)[:rows] for tap in main.traced.taps])

    def export_page(self, group: int, page: int) -> memoryview:
        return self._state[group].page(page).copy().data

    def import_page(self, group: int, page: int, data: memoryview) -> None:
        self._state[group].page(page)[:] = np.frombuffer(data, np.uint8)

    def seconds_by_operation(self) -> dict[str, float]:
        """The time that each kind of operation has taken since loading."""
        seconds: defaultdict[str, float] = defaultdict(float)
        for loaded in self._programs.values():
            spent = iter(loaded.native.seconds())
            for op in loaded.traced.ops:
                seconds[type(op).__name__] += sum(
                    islice(spent, loaded.lowering.instruction_count(op))
                )
        return {**seconds, "Sampling": self._sampler.seconds}

    def watch(self, batch: Batch, observe: Callable[[str, F32], None]) -> None:
        """Run a batch without copies, and show each matrix's name and inputs to `observe`."""
        main = self._programs["main"]
        for op in main.traced.ops:
            if isinstance(op, ops.Linear):
                rows = len(batch.tokens if op.x.rows == "tokens" else batch.out_rows)
                observe(op.weight, main.lowering.view(op.x)[:rows])
            run(main.lowering.lower([op]), batch)

    def _run_main(self, batch: Batch, then: _native.Sampling | None = None) -> None:
        self._copy_pages(batch)
        run(self._programs["main"].native, batch, then=then)

    def _copy_pages(self, batch: Batch) -> None:
        for group, source, target in batch.copies.tolist():
            self._state[group].page(target)[:] = self._state[group].page(source)
