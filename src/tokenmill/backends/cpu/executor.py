"""Turns a traced program into a native one, and runs batches on it."""

from collections import defaultdict

import numpy as np

from tokenmill.backends.cpu import _native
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


def optimize(program: Program) -> Program:
    def can_gate(linear: ops.Linear) -> bool:
        return linear.bias is None and linear.out.width % PANEL_ROWS == 0

    return fuse_linears(program, can_gate)


def buffer_bytes(buffer: Buffer, rows: int, out_rows: int) -> int:
    return 4 * buffer.width * (rows if buffer.rows == "tokens" else out_rows)


class CpuExecutor:
    def __init__(
        self, device: _native.Device, plan: ModelPlan, weights: PackedWeights, capacity: Capacity
    ) -> None:
        program = optimize(plan.programs["main"])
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
            self._emit(op)

    def forward(self, batch: Batch) -> F32:
        self._run(batch, None)
        return self._logits[: len(batch.out_rows)]

    def step(self, batch: Batch, how: SampleRows) -> Records:
        result = how.empty_result()
        rules, adjustments = how.rules.view(np.uint8), how.adjustments.view(np.uint8)
        out = result.view(np.uint8)
        sampling = _native.Sampling(self._sampler, self._logits, rules, adjustments, how.masks, out)
        self._run(batch, sampling)
        return result

    def seconds_by_operation(self) -> dict[str, float]:
        """The time that each kind of operation has taken since loading."""
        seconds: defaultdict[str, float] = defaultdict(float)
        for op, spent in zip(self._ops, self._program.seconds(), strict=True):
            seconds[type(op).__name__] += spent
        return dict(seconds)

    def _run(self, batch: Batch, then: _native.Sampling | None) -> None:
        for group, source, target in batch.copies.tolist():
            self._caches[group].copy_page(source, target)
        self._program.run(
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

    def _emit(self, op: Op) -> None:
        program, weights, view = self._program, self._weights, self._view
        rows, out = _native.RowSet[op.out.rows], view(op.out)
        match op:
            case ops.Embed():
                program.embed(weights.matrix(op.table), out)
            case ops.Linear():
                matrix = weights.matrix(op.weight)
                bias = None if op.bias is None else weights.vector(op.bias)
                residual = None if op.residual is None else view(op.residual)
                program.linear(rows, view(op.x), matrix, bias, residual, op.gated, out)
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
                cache = self._caches[op.state_group].layer(op.layer)
                program.attention(*inputs, op.head_size, op.scale, op.state_group, cache, out)
            case ops.OutputRows():
                program.output_rows(view(op.x), out)
