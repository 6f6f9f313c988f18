"""Turns a traced program into a native one, and runs batches on it."""

from collections import defaultdict
from collections.abc import Callable, Sized

import numpy as np

from tokenmill.backends.cpu.kv_cache import KvCache
from tokenmill.backends.cpu.memory import allocate
from tokenmill.backends.cpu.packing import PANEL_ROWS
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import F32, Batch
from tokenmill.contracts.sampling import Records, SampleRows
from tokenmill.ir import ops
from tokenmill.ir.ops import Op, Value
from tokenmill.ir.passes import Buffer, assign_buffers, fuse_linears
from tokenmill.ir.plan import ModelPlan, Program
from tokenmill.native import _native


def optimize(program: Program, parts_of: Callable[[str], Sized]) -> Program:
    def can_gate(linear: ops.Linear) -> bool:
        is_whole = len(parts_of(linear.weight)) == 1
        return is_whole and linear.bias is None and linear.out.width % PANEL_ROWS == 0

    return fuse_linears(program, can_gate)


def buffer_bytes(buffer: Buffer, rows: int, out_rows: int) -> int:
    return 4 * buffer.width * (rows if buffer.rows == "tokens" else out_rows)


class CpuExecutor:
    def __init__(
        self, device: _native.Device, plan: ModelPlan, weights: PackedWeights, capacity: Capacity
    ) -> None:
        program = optimize(plan.programs["main"], weights.parts)
        self._device = device
        self._ops = program.ops
        self._weights = weights
        self._caches = [KvCache(group, capacity.pages) for group in plan.state]
        self._buffer_of = assign_buffers(program)
        self._arrays: dict[Buffer, F32] = {}
        for buffer in set(self._buffer_of.values()):
            memory = allocate(buffer_bytes(buffer, capacity.rows, capacity.out_rows))
            self._arrays[buffer] = memory.view(np.float32).reshape(-1, buffer.width)
        self._logits = self._view(program.result)
        self._sampler = _native.Sampler(device)
        self._program = _native.Program(device)
        for op in program.ops:
            self._emit(self._program, op)

    def forward(self, batch: Batch) -> F32:
        self._run(self._program, batch, None)
        return self._logits[: len(batch.out_rows)]

    def step(self, batch: Batch, how: SampleRows) -> Records:
        result = how.empty_result()
        rules, adjustments = how.rules.view(np.uint8), how.adjustments.view(np.uint8)
        out = result.view(np.uint8)
        sampling = _native.Sampling(self._sampler, self._logits, rules, adjustments, how.masks, out)
        self._run(self._program, batch, sampling)
        return result

    def seconds_by_operation(self) -> dict[str, float]:
        """The time that each kind of operation has taken since loading."""
        seconds: defaultdict[str, float] = defaultdict(float)
        for op, spent in zip(self._ops, self._program.seconds(), strict=True):
            seconds[type(op).__name__] += spent
        return dict(seconds)

    def watch(self, batch: Batch, observe: Callable[[str, F32], None]) -> None:
        """Run a batch without copies, and show each matrix's name and inputs to `observe`."""
        for op in self._ops:
            if isinstance(op, ops.Linear):
                rows = len(batch.tokens if op.x.rows == "tokens" else batch.out_rows)
                observe(op.weight, self._view(op.x)[:rows])
            program = _native.Program(self._device)
            self._emit(program, op)
            self._run(program, batch, None)

    def _run(self, program: _native.Program, batch: Batch, then: _native.Sampling | None) -> None:
        for group, source, target in batch.copies.tolist():
            self._caches[group].copy_page(source, target)
        program.run(
            batch.tokens,
            batch.positions,
            batch.row_starts,
            batch.past_lens,
            batch.page_tables,
            batch.out_rows,
            then,
        )

    def _view(self, value: Value) -> F32:
        array = self._arrays[self._buffer_of[value.source]]
        return array[:, value.start : value.start + value.width]

    def _emit(self, program: _native.Program, op: Op) -> None:
        weights, view = self._weights, self._view
        rows, out = _native.RowSet[op.out.rows], view(op.out)
        match op:
            case ops.Embed():
                (table,) = weights.parts(op.table)
                program.embed(table.matrix, out)
            case ops.Linear():
                for part in weights.parts(op.weight):
                    own = part.rows
                    bias = None if op.bias is None else weights.vector(op.bias)[own]
                    residual = None if op.residual is None else view(op.residual)[:, own]
                    operands = view(op.x), part.matrix, part.order, bias, residual
                    program.linear(rows, *operands, op.gated, out[:, own])
            case ops.Add():
                program.add(rows, view(op.a), view(op.b), out)
            case ops.SwiGlu():
                program.swiglu(rows, view(op.x), out)
            case ops.RmsNorm():
                program.rms_norm(rows, view(op.x), weights.vector(op.weight), op.epsilon, out)
            case ops.Rotation():
                program.rotation(op.frequencies, op.scale, out)
            case ops.Rope():
                program.rope(view(op.x), view(op.rotation), out)
            case ops.Attention():
                inputs = view(op.queries), view(op.keys), view(op.values)
                cache = self._caches[op.state_group]
                state = op.state_group, cache.format, cache.layer(op.layer)
                program.attention(*inputs, op.head_size, op.scale, *state, out)
            case ops.OutputRows():
                program.output_rows(view(op.x), out)
