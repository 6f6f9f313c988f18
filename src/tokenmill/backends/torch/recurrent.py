"""Convolutions and recurrences in plain torch."""

import torch

from tokenmill.backends.torch.plain import OPERATIONS
from tokenmill.backends.torch.run import Run
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.recurrence import Recurrence
from tokenmill.ir.ops.sum_groups import SumGroups

# Mamba-2 takes so many tokens in one go, at a cost that grows with their square.
_CHUNK = 64


@OPERATIONS.runs(Convolve)
def _convolve(run: Run, op: Convolve) -> torch.Tensor:
    def advance(earlier: torch.Tensor, rows: slice) -> torch.Tensor:
        x = torch.cat([earlier, run.read(op.x, rows)])
        earlier.copy_(x[-len(earlier) :])
        if (weight := run.vector(op.weight)) is None:
            return x[:-1]
        windows = x.unfold(0, len(earlier) + 1, 1)[:, :, :: op.dilation]
        return (windows * weight.view(-1, op.taps)).sum(dim=2)

    convolved, bias = run.scan(op, advance), run.vector(op.bias)
    return convolved if bias is None else convolved + bias


@OPERATIONS.runs(Recurrence)
def _recurrence(run: Run, op: Recurrence) -> torch.Tensor:
    return run.scan(op, lambda state, rows: _advance(run, op, state, rows))


@OPERATIONS.runs(SumGroups)
def _sum_groups(run: Run, op: SumGroups) -> torch.Tensor:
    return run.read(op.x).reshape(-1, op.out.width, op.group).sum(dim=2)


def _advance(run: Run, op: Recurrence, state: torch.Tensor, rows: slice) -> torch.Tensor:
    """Updates one sequence's state, [head, key, value], by some rows, and gives their results."""

    def by_key(x: torch.Tensor) -> torch.Tensor:
        """As [token, head, key, 1]."""
        key_heads = x.reshape(-1, op.key_heads, op.key_size, 1)
        return key_heads.repeat_interleave(op.value_heads // op.key_heads, dim=1)

    def as_gate(x: torch.Tensor) -> torch.Tensor:
        return by_key(x) if op.gates_keys else x.reshape(-1, op.value_heads, 1, 1)

    bonus = run.vector(op.bonus)
    bonus = state.new_zeros(()) if bonus is None else as_gate(bonus)[0]
    results = []
    for first in range(rows.start, rows.stop, _CHUNK):
        chunk = slice(first, min(first + _CHUNK, rows.stop))
        values = run.read(op.values, chunk).reshape(-1, op.value_heads, 1, op.value_size)
        inputs = [by_key(run.read(op.queries, chunk)), by_key(run.read(op.keys, chunk)), values]
        inputs += [as_gate(run.read(gate, chunk)) for gate in op.gates]
        if op.rule == "mamba2":
            results.append(_mamba2(state, *inputs) + (bonus * values).squeeze(2))
        else:
            tokens = zip(*inputs, strict=True)
            results.append(torch.stack([_step(op, state, bonus, *token) for token in tokens]))
    return torch.cat(results).flatten(1)


def _step(
    op: Recurrence, state: torch.Tensor, bonus: torch.Tensor, *token: torch.Tensor
) -> torch.Tensor:
    """One token's result, [head, value]."""
    query, key, value, decay, *gates = token
    seen = state
    if op.rule == "rwkv6":
        seen = state + bonus * key * value
        state.mul_(decay).add_(key * value)
    elif op.rule == "rwkv7":
        strength, removal = gates
        removed = strength * removal * (removal * state).sum(dim=1, keepdim=True)
        state.mul_(decay).add_(key * value - removed)
    else:
        state.mul_(decay)
        state.add_(gates[0] * key * (value - (key * state).sum(dim=1, keepdim=True)))
    return (query * seen).sum(dim=1)


def _mamba2(state: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """A chunk as masked attention, which Dao and Gu (2024) call the dual form.

    The result is [token, head, value].
    """
    # Each becomes [head, token, size].
    queries, keys, values, decay, strength = (x.flatten(2).transpose(0, 1) for x in inputs)
    values, count = values * strength, values.shape[1]
    is_later = torch.ones(count, count, dtype=torch.bool, device=state.device).tril(-1)
    # [head, token, earlier token]: the product of the decays since the earlier one.
    kept = torch.where(is_later, decay, 1.0).cumprod(dim=1).tril()
    kept_of_state = decay.cumprod(dim=1)
    out = (queries @ keys.mT * kept) @ values + kept_of_state * (queries @ state)
    state.mul_(kept_of_state[:, -1:]).add_((keys.mT * kept[:, -1:]) @ values)
    return out.transpose(0, 1)
