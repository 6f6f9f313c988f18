"""The formulas of convolutions and recurrences."""

import numpy as np

from tokenmill.backends.reference.formulas import OPERATIONS
from tokenmill.backends.reference.run import Array, Run
from tokenmill.ir.arrays import F32
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.recurrence import Recurrence
from tokenmill.ir.ops.sum_groups import SumGroups


@OPERATIONS.runs(Convolve)
def _convolve(run: Run, op: Convolve) -> Array:
    def step(earlier: F32, row: int) -> Array:
        window = np.vstack([earlier, run.read(op.x)[row]])
        earlier[:] = window[1:]
        if op.weight is None:
            return np.asarray(window[0])
        products = window[:: op.dilation].T * run.weights[op.weight].reshape(-1, op.taps)
        return np.asarray(products.sum(axis=1))

    return run.scan(op, step) + (0 if op.bias is None else run.weights[op.bias])


@OPERATIONS.runs(Recurrence)
def _recurrence(run: Run, op: Recurrence) -> Array:
    def by_key(vector: Array) -> Array:
        """As [value head, key_size, 1]."""
        return vector.reshape(-1, op.key_size, 1).repeat(op.value_heads // op.key_heads, axis=0)

    def as_gate(vector: Array) -> Array:
        return by_key(vector) if op.gates_keys else vector[:, None, None]

    def step(state: F32, row: int) -> Array:
        query, key = by_key(run.read(op.queries)[row]), by_key(run.read(op.keys)[row])
        value = run.read(op.values)[row].reshape(-1, 1, op.value_size)
        decay, *gates = (as_gate(run.read(gate)[row]) for gate in op.gates)
        bonus = 0 if op.bonus is None else as_gate(run.weights[op.bonus])

        def read_with(probe: Array) -> Array:
            return np.asarray((probe * state).sum(axis=1, keepdims=True))

        if op.rule == "rwkv6":
            out = read_with(query) + (query * bonus * key * value).sum(axis=1, keepdims=True)
            state[:] = decay * state + key * value
        elif op.rule == "rwkv7":
            strength, removal = gates
            state[:] = decay * state - strength * removal * read_with(removal) + key * value
            out = read_with(query)
        elif op.rule == "delta":
            state *= decay
            state += gates[0] * key * (value - read_with(key))
            out = read_with(query)
        else:
            state[:] = decay * state + gates[0] * key * value
            out = read_with(query) + bonus * value
        return np.asarray(out).ravel()

    return run.scan(op, step)


@OPERATIONS.runs(SumGroups)
def _sum_groups(run: Run, op: SumGroups) -> Array:
    return np.asarray(run.read(op.x).reshape(-1, op.out.width, op.group).sum(axis=2))
