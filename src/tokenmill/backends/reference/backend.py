"""Runs a program in NumPy, operation by operation, with dequantized weights."""

import numpy as np

from tokenmill.backends import host
from tokenmill.backends.reference import arithmetic
from tokenmill.backends.reference.sampling import sample
from tokenmill.contracts.backend import Capacity, Footprint, WeightSource
from tokenmill.contracts.batch import F32, PAGE_TOKENS, Batch
from tokenmill.contracts.sampling import Records, SampleRows
from tokenmill.ir import ops
from tokenmill.ir.ops import Op, Value
from tokenmill.ir.plan import ModelPlan, StateGroup
from tokenmill.quant.formats import in_input_order


class ReferenceBackend:
    description = "reference (NumPy)"

    def available_memory(self) -> int:
        return host.available_memory()

    def footprint(
        self, plan: ModelPlan, weights: WeightSource, rows: int, out_rows: int
    ) -> Footprint:
        results = [op.out for op in plan.programs["main"].ops]
        counts = {"tokens": rows, "outputs": out_rows}
        return Footprint(
            weights=sum(4 * spec.rows * (spec.columns or 1) for spec in plan.weights.values()),
            buffers=sum(4 * counts[value.rows] * value.width for value in results),
            page=sum(_new_cache(group, 1).nbytes for group in plan.state),
        )

    def load(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity
    ) -> "ReferenceExecutor":
        return ReferenceExecutor(plan, weights, capacity)


def _new_cache(group: StateGroup, pages: int) -> F32:
    shape = (pages, group.layers, 2, PAGE_TOKENS, group.kv_heads, group.head_size)
    return np.zeros(shape, np.float32)


class ReferenceExecutor:
    def __init__(self, plan: ModelPlan, weights: WeightSource, capacity: Capacity) -> None:
        self._program = plan.programs["main"]
        self._state = plan.state
        self._caches = [_new_cache(group, capacity.pages) for group in plan.state]
        self._weights: dict[str, F32] = {}
        self._results: dict[int, F32] = {}
        for name, spec in plan.weights.items():
            if spec.columns is None:
                self._weights[name] = weights.vector(name)
            else:
                slabs = [
                    in_input_order(slab.dequantize(), part.order)
                    for part in weights.parts(name)
                    for slab in part.slabs()
                ]
                self._weights[name] = np.concatenate(slabs)

    def forward(self, batch: Batch) -> F32:
        for group, source, target in batch.copies:
            self._caches[group][target] = self._caches[group][source]
        # Overflow and NaN show in the logits, where the sampler reports them.
        with np.errstate(all="ignore"):
            for op in self._program.ops:
                self._results[op.out.source] = self._run(op, batch)
        return self._read(self._program.result)

    def step(self, batch: Batch, how: SampleRows) -> Records:
        return sample(self.forward(batch), how)

    def _read(self, value: Value) -> F32:
        return self._results[value.source][:, value.start : value.start + value.width]

    def _run(self, op: Op, batch: Batch) -> F32:
        read, weights = self._read, self._weights
        match op:
            case ops.Embed():
                return weights[op.table][batch.tokens]
            case ops.Linear():
                out = read(op.x) @ weights[op.weight].T
                if op.bias is not None:
                    out += weights[op.bias]
                if op.gated:
                    out = arithmetic.swiglu(out)
                return out if op.residual is None else out + read(op.residual)
            case ops.Add():
                return read(op.a) + read(op.b)
            case ops.SwiGlu():
                return arithmetic.swiglu(read(op.x))
            case ops.RmsNorm():
                return arithmetic.rms_norm(read(op.x), weights[op.weight], op.epsilon)
            case ops.Rotation():
                return arithmetic.rotation(batch.positions, op.frequencies, op.scale)
            case ops.Rope():
                return arithmetic.rope(read(op.x), read(op.rotation))
            case ops.Attention():
                return self._attention(op, batch)
            case ops.OutputRows():
                return read(op.x)[batch.out_rows]

    def _attention(self, op: ops.Attention, batch: Batch) -> F32:
        def heads(value: Value) -> F32:
            return self._read(value).reshape(len(batch.tokens), -1, op.head_size)

        queries, format = heads(op.queries), self._state[op.state_group].format
        keys, values = (arithmetic.as_cached(heads(x), format) for x in (op.keys, op.values))
        key_cache = self._caches[op.state_group][:, op.layer, 0]
        value_cache = self._caches[op.state_group][:, op.layer, 1]
        out = np.empty_like(queries)
        for sequence, past in enumerate(batch.past_lens):
            rows = slice(*batch.row_starts[sequence : sequence + 2])
            positions = np.arange(past + rows.stop - rows.start)
            pages = batch.page_tables[op.state_group][sequence, positions // PAGE_TOKENS]
            slots = positions % PAGE_TOKENS
            key_cache[pages[past:], slots[past:]] = keys[rows]
            value_cache[pages[past:], slots[past:]] = values[rows]
            out[rows] = arithmetic.causal_attention(
                queries[rows] * np.float32(op.scale),
                key_cache[pages, slots],
                value_cache[pages, slots],
            )
        return out.reshape(len(out), -1)
