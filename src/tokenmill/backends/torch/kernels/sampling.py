"""Draws a token from each row, in the order of the vocabulary and so without a sort."""

import torch
import triton
import triton.language as tl

from tokenmill.contracts.sampling import GREEDY_TEMPERATURE

_LANES = 4096


def draw(logits: torch.Tensor, temperatures: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    """The token of a row whose highest logit is not finite has no meaning."""
    out = logits.new_empty(len(logits), dtype=torch.int64)
    lanes = min(_LANES, triton.next_power_of_2(logits.shape[1]))
    _draw[(len(logits),)](
        logits,
        temperatures,
        uniforms,
        out,
        logits.stride(0),
        SIZE=logits.shape[1],
        GREEDY=GREEDY_TEMPERATURE,
        LANES=lanes,
        num_warps=16,
    )
    return out


@triton.jit
def _draw(
    logits: tl.tensor,
    temperatures: tl.tensor,
    uniforms: tl.tensor,
    out: tl.tensor,
    stride: int,
    SIZE: tl.constexpr,
    GREEDY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    own = logits + row * stride + lanes
    best, where = tl.full((LANES,), float("-inf"), tl.float32), tl.zeros((LANES,), tl.int32)
    for start in range(0, SIZE, LANES):
        values = tl.load(own + start, start + lanes < SIZE, float("-inf"))
        where, best = (
            tl.where(values > best, start + lanes, where),
            tl.where(values > best, values, best),
        )
    highest = tl.max(best)
    token = tl.min(tl.where(best == highest, where, SIZE))

    temperature = tl.load(temperatures + row)
    if temperature >= GREEDY:
        masses = tl.zeros((LANES,), tl.float64)
        for start in range(0, SIZE, LANES):
            values = tl.load(own + start, start + lanes < SIZE, float("-inf"))
            masses += tl.exp((values - highest) / temperature).to(tl.float64)
        left = tl.load(uniforms + row) * tl.sum(masses)
        drawn = tl.min(tl.full((LANES,), SIZE, tl.int32))
        for start in range(0, SIZE, LANES):
            values = tl.load(own + start, start + lanes < SIZE, float("-inf"))
            weights = tl.exp((values - highest) / temperature).to(tl.float64)
            is_past = (tl.cumsum(weights, 0) > left) & (weights > 0)
            drawn = tl.minimum(drawn, tl.min(tl.where(is_past, start + lanes, SIZE)))
            left -= tl.sum(weights)
        token = tl.where(drawn < SIZE, drawn, token)
    tl.store(out + row, token)
