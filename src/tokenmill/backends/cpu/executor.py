"""Runs batches on a model that the native runtime has loaded."""

from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu.lowering import LoweredProgram, lower
from tokenmill.backends.cpu.memory import spread
from tokenmill.backends.cpu.running import native_sampling, run
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.backends.named_inputs import values_of
from tokenmill.contracts.backend import Capacity, Peers
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.sampling import Records, SamplingMetadata
from tokenmill.ir.arrays import F32
from tokenmill.ir.ops import Activation, Value
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.tracer import Tracer
from tokenmill.ir.weights import WeightSpec
from tokenmill.native import _native


class _LoadedProgram:
    """A native program, with NumPy views of its buffers."""

    def __init__(self, lowered: LoweredProgram, native: _native.Program) -> None:
        self.lowered = lowered
        self.native = native
        self.instructions = lowered.instructions
        self.result: F32 = native.value("output.result")
        inputs = (op for op in lowered.optimized.ops if isinstance(op, Input))
        self._inputs = [(op, native.value(f"input.{op.name}")) for op in inputs]

    def fill_inputs(self, batch: Batch) -> None:
        for op, buffer in self._inputs:
            given, target = values_of(op, batch), buffer[: len(batch.tokens)]
            if (given.shape, given.dtype) != (target.shape, target.dtype):
                raise ValueError(
                    f"the batch needs the input {op.name!r}: {target.dtype} {target.shape}"
                )
            target[:] = given

    def run_instruction(self, index: int, batch: Batch) -> None:
        place = run(self.native, batch, index, seconds=0)
        while place >= len(self.instructions):
            place = run(self.native, batch, place, seconds=0)

    def rows_of(self, value: Value, batch: Batch) -> NDArray[Any]:
        """A view, which holds the value only until its buffer is used again."""
        rows = len(batch.tokens if value.rows == "tokens" else batch.out_rows)
        buffer = self.native.buffer(self.lowered.buffer_of[value.source])
        return buffer[:rows, value.start : value.start + value.width]


class CpuExecutor:
    def __init__(
        self,
        device: _native.Device,
        plan: ModelPlan,
        weights: PackedWeights,
        capacity: Capacity,
        peers: Peers | None = None,
        lender: "CpuExecutor | None" = None,
        nodes: Sequence[int] = (),
    ) -> None:
        """A weight that is not among its own `weights` is read from those of the `lender`.

        Every thread reads the KV cache, so it is spread over their NUMA `nodes`.
        """
        self._device, self._plan, self._weights = device, plan, weights
        communicator = None if peers is None else peers.communicator()
        self._all_weights = [weights] if lender is None else [weights, lender._weights]
        layouts = [layout for own in self._all_weights for layout in own.layouts]
        blocks = [block for own in self._all_weights for block in own.blocks]
        data, programs = lower(plan, layouts, capacity)
        self._executable = _native.Executable(
            device, data, blocks, communicator, weights.watcher, weights.pager
        )
        for group in range(len(plan.state)):
            spread(self._executable.state_memory(group), nodes)
        self._programs = {
            name: _LoadedProgram(lowered, self._executable.program(name))
            for name, lowered in programs.items()
        }
        self._sampler = _native.Sampler(device)

    def forward(self, batch: Batch) -> F32:
        main = self._programs["main"]
        main.fill_inputs(batch)
        run(main.native, batch)
        return main.result[: len(batch.out_rows)]

    def step(self, batch: Batch, sampling: SamplingMetadata) -> Records:
        main, result = self._programs["main"], sampling.empty_result()
        main.fill_inputs(batch)
        run(main.native, batch, then=native_sampling(self._sampler, main.result, sampling, result))
        return result

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        loaded, place = self._programs[program], 0
        loaded.fill_inputs(batch)
        while place := run(loaded.native, batch, place, seconds):
            yield
        return loaded.result[: len(batch.out_rows)]

    def run_instruction(
        self, program: str, index: int, operands: Mapping[str, NDArray[Any]]
    ) -> F32:
        """Runs one instruction that treats each row alone, on operands by their fields' names."""
        loaded = self._programs[program]
        op, rows = loaded.instructions[index], len(next(iter(operands.values())))
        batch = Batch.of_rows(np.zeros(rows, np.int32))
        for name, value in op.named_inputs().items():
            loaded.rows_of(value, batch)[:] = operands[name]
        loaded.run_instruction(index, batch)
        return loaded.rows_of(op.out, batch)

    def interrupt(self, program: str, rows: int) -> Callable[[], None]:
        loaded = self._programs[program]
        indices = set(loaded.lowered.buffer_of.values())
        overwritten = [loaded.native.buffer(index)[:rows] for index in indices]
        saved = [buffer.copy() for buffer in overwritten]

        def restore() -> None:
            for buffer, content in zip(overwritten, saved, strict=True):
                buffer[:] = content

        return restore

    def tapped(self, batch: Batch) -> F32:
        main = self._programs["main"]
        return np.hstack([main.rows_of(tap, batch) for tap in main.lowered.optimized.taps])

    def export_page(self, group: int, page: int) -> memoryview:
        return memoryview(self._executable.export_page(group, page))

    def import_page(self, group: int, page: int, data: memoryview) -> None:
        self._executable.import_page(group, page, np.frombuffer(data, np.uint8))

    def seconds_by_operation(self) -> dict[str, float]:
        """The time that each kind of operation has taken since loading."""
        seconds: defaultdict[str, float] = defaultdict(float)
        for loaded in self._programs.values():
            for op, spent in zip(loaded.lowered.instructions, loaded.native.seconds(), strict=True):
                seconds[type(op).__name__] += spent
        return {**seconds, "Sampling": self._sampler.seconds}

    def watch(self, batch: Batch, observe: Callable[[str, F32], None]) -> None:
        """Runs a batch, and shows `observe` each matrix's name and inputs, as [rows, columns].

        An expert's matrices are shown under their own names, with the rows that were sent to it.
        """
        from tokenmill.ir.ops.grouped_linear import GroupedLinear  # Most starts never need it.

        main = self._programs["main"]
        main.fill_inputs(batch)
        for index, op in enumerate(main.lowered.instructions):
            if isinstance(op, Linear):
                observe(op.weight, main.rows_of(op.x, batch))
            elif isinstance(op, GroupedLinear):
                size = op.x.width // op.groups
                observe(
                    op.weight, main.rows_of(op.x, batch).reshape(-1, size)[:, : size - op.passed]
                )
            elif isinstance(op, MoE):
                x, expert_ids = main.rows_of(op.x, batch), main.rows_of(op.expert_ids, batch)
                for expert in np.unique(expert_ids).tolist():
                    self._watch_expert(op, expert, x[(expert_ids == expert).any(axis=1)], observe)
            main.run_instruction(index, batch)

    def _watch_expert(
        self, op: MoE, expert: int, x: F32, observe: Callable[[str, F32], None]
    ) -> None:
        gate_up_name, gate_up = self._plan.weights[op.gate_up].member(expert)
        down_name, _ = self._plan.weights[op.down].member(expert)
        observe(gate_up_name, x)
        observe(down_name, self._gated_product(gate_up, op.function, x))

    def _gated_product(self, weight: WeightSpec, function: Activation, x: F32) -> F32:
        """Repeats an expert's first half as a program of its own, since a run does not keep it."""
        trace = Tracer()
        rows = trace.output_rows(trace.features(x.shape[1]))
        hidden = trace.gate(trace.linear(rows, trace.weight(weight.segments, x.shape[1])), function)
        plan = replace(self._plan, programs={"main": trace.program(hidden)}, state=())
        executor = CpuExecutor(self._device, plan, self._weights, Capacity(len(x), len(x), ()))
        return executor.forward(Batch.of_rows(x))
