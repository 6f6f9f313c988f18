"""Hands a mixture of experts to the CPU, between two graphs of a step."""

import numpy as np
import torch

from tokenmill.backends.torch.target import Target
from tokenmill.contracts.backend import RunExperts
from tokenmill.ir.arrays import F32, I32
from tokenmill.ir.ops.moe import MoE


def blank_experts(op: MoE, x: F32, expert_ids: I32, expert_weights: F32) -> F32:
    """A `RunExperts` for the profiling run, whose weights are all zeros."""
    return np.zeros((len(x), op.out.width), np.float32)


class HostExperts:
    """Values pass through pinned buffers, and a layer waits for the device once."""

    def __init__(self, run_experts: RunExperts, target: Target, most_rows: int) -> None:
        self._run_experts = run_experts
        self._target = target
        self._most_rows = most_rows
        self._buffers: dict[tuple[str, int], torch.Tensor] = {}

    def run(
        self, op: MoE, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        rows, device, is_cuda = len(x), self._target.device, self._target.is_cuda
        if not rows:
            return x.new_zeros((0, op.out.width))
        operands = []
        for role, tensor in (("x", x), ("ids", ids.int()), ("weights", weights)):
            buffer = self._buffer(role, rows, tensor.shape[1], tensor.dtype)
            operands.append(buffer.copy_(tensor, non_blocking=is_cuda).numpy())
        if is_cuda:
            # This also ends the upload of the layer before, whose buffer is overwritten below.
            torch.cuda.current_stream(device).synchronize()
        result = self._buffer("result", rows, op.out.width, torch.float32)
        result.numpy()[:] = self._run_experts(op, *operands)
        return result.to(device, non_blocking=is_cuda, copy=True)

    def _buffer(self, role: str, rows: int, width: int, kind: torch.dtype) -> torch.Tensor:
        if (key := (role, width)) not in self._buffers:
            size, is_pinned = (self._most_rows, width), self._target.is_cuda
            self._buffers[key] = torch.empty(size, dtype=kind, device="cpu", pin_memory=is_pinned)
        return self._buffers[key][:rows]
