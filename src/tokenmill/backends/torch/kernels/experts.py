"""The router of a mixture of experts, and sorting rows by their expert or adapter."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.kernels.products import Assignment, row_tile
from tokenmill.backends.torch.kernels.rows import activated
from tokenmill.ir.ops.router import Router

_CHOICES_AT_ONCE = 1024


def route(
    op: Router,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    scales: torch.Tensor | None,
    chosen: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's experts and their weights. Even a row of NaNs gets experts that exist."""
    ids = logits.new_empty((len(logits), op.top_k), dtype=torch.int32)
    weights, size = torch.empty_like(ids, dtype=torch.float32), op.logits.width // op.groups
    if len(logits):
        _route[(len(logits),)](
            logits,
            bias,
            scales,
            chosen,
            ids,
            weights,
            logits.stride(0),
            0 if chosen is None else chosen.stride(0),
            op.epsilon,
            float(op.scale),
            SCORING=op.scoring,
            NORMALIZES=op.normalizes,
            TOP_K=op.top_k,
            GROUPS=op.groups,
            SIZE=size,
            TOP_GROUPS=op.top_groups,
            GROUP_TOP_K=op.group_top_k,
            TOP_LANES=triton.next_power_of_2(op.top_k),
            GROUP_LANES=triton.next_power_of_2(op.groups),
            SIZE_LANES=triton.next_power_of_2(size),
            num_warps=1,
        )
    return ids, weights


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    stride: int,
    chosen_stride: int,
    epsilon: float,
    scale: float,
    SCORING: tl.constexpr,
    NORMALIZES: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_TOP_K: tl.constexpr,
    TOP_LANES: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    SIZE_LANES: tl.constexpr,
) -> None:
    row, last = tl.program_id(0).to(tl.int64), GROUPS * SIZE - 1
    groups, within = tl.arange(0, GROUP_LANES)[:, None], tl.arange(0, SIZE_LANES)[None, :]
    exists = (groups < GROUPS) & (within < SIZE)
    experts = tl.where(exists, groups * SIZE + within, last + 1)
    values = tl.load(logits + row * stride + experts, exists, float("-inf")).to(tl.float32)
    if SCORING == "softmax":
        scores = tl.exp(values - tl.max(values))
        scores /= tl.sum(scores)
    elif SCORING == "sigmoid":
        scores = activated(values, "sigmoid")
    else:
        scores = tl.sqrt(activated(values, "softplus"))
    choices = scores
    if bias is not None:
        choices += tl.load(bias + experts, exists, 0.0)
    choices = tl.where(exists, choices, float("-inf"))
    if GROUPS > 1:
        is_kept = _rank_of_groups(choices, GROUP_TOP_K) < TOP_GROUPS
        choices = tl.where(is_kept[:, None], choices, float("-inf"))

    ranks = tl.arange(0, TOP_LANES)
    best_ids, best_scores = tl.zeros((TOP_LANES,), tl.int32), tl.zeros((TOP_LANES,), tl.float32)
    for rank in range(TOP_K):
        if chosen is None:
            expert = tl.min(tl.where(choices == tl.max(choices), experts, last))
        else:
            expert = tl.load(chosen + row * chosen_stride + rank).to(tl.int32)
        expert = tl.minimum(tl.maximum(expert, 0), last)
        best_ids = tl.where(ranks == rank, expert, best_ids)
        score = tl.sum(tl.where(experts == expert, scores, 0.0))
        best_scores = tl.where(ranks == rank, score, best_scores)
        choices = tl.where(experts == expert, float("-inf"), choices)
    if NORMALIZES:
        best_scores /= tl.sum(best_scores) + epsilon
    if scales is not None:
        best_scores *= tl.load(scales + best_ids)
    tl.store(ids + row * TOP_K + ranks, best_ids, ranks < TOP_K)
    tl.store(weights + row * TOP_K + ranks, best_scores * scale, ranks < TOP_K)


@triton.jit
def _rank_of_groups(choices: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """By the sum of each group's COUNT best choices. Ties go to the earlier group."""
    groups, within = tl.arange(0, choices.shape[0]), tl.arange(0, choices.shape[1])[None, :]
    totals = tl.zeros((choices.shape[0],), tl.float32)
    for _ in tl.static_range(COUNT):
        best = tl.max(choices, 1)
        first = tl.min(tl.where(choices == best[:, None], within, choices.shape[1]), 1)
        choices = tl.where(within == first[:, None], float("-inf"), choices)
        totals += best
    is_earlier = (totals[None, :] == totals[:, None]) & (groups[None, :] < groups[:, None])
    return tl.sum(((totals[None, :] > totals[:, None]) | is_earlier).to(tl.int32), 1)


def assign(ids: torch.Tensor, members: int, most_tile_rows: int) -> Assignment:
    """Sorts the choices in `ids`, [row, choice], by member. A negative id chooses none.

    No shape depends on the ids, so the host need not wait for them.
    """
    choices = ids.numel()
    tile_rows = min(row_tile(triton.cdiv(choices, members)), most_tile_rows)
    count = choices if choices <= members else choices // tile_rows + members
    order = ids.new_empty(choices, dtype=torch.int32)
    tiles = ids.new_empty((count, 3), dtype=torch.int32)
    _assign[(members,)](
        ids.contiguous(), order, tiles, choices, count, tile_rows, LANES=_CHOICES_AT_ONCE
    )
    return Assignment(order, tiles, tile_rows, ids.shape[1])


@triton.jit(do_not_specialize=["ids", "choices", "tile_count", "tile_rows"])
def _assign(
    ids: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    choices: int,
    tile_count: int,
    tile_rows: int,
    LANES: tl.constexpr,
) -> None:
    member, members, lanes = tl.program_id(0), tl.num_programs(0), tl.arange(0, LANES)
    earlier = tl.zeros((LANES,), tl.int32)
    for first in range(0, choices, LANES):
        own = tl.load(ids + first + lanes, first + lanes < choices, -1)
        earlier += ((own >= 0) & (own < member)).to(tl.int32)
    start = tl.sum(earlier)
    stop = start
    for first in range(0, choices, LANES):
        is_own = tl.load(ids + first + lanes, first + lanes < choices, -1) == member
        tl.store(order + stop + tl.cumsum(is_own.to(tl.int32), 0) - 1, first + lanes, is_own)
        stop += tl.sum(is_own.to(tl.int32))

    # Either rule leaves each member enough tiles, without knowing how many the others need.
    is_sparse = choices <= members
    first_tile = tl.where(is_sparse, start, start // tile_rows + member)
    last_tile = tl.where(is_sparse, stop, stop // tile_rows + member + 1)
    last_tile = tl.where(member == members - 1, tile_count, last_tile)
    for first in range(first_tile, last_tile, LANES):
        own = first + lanes
        tl.store(tiles + 3 * own, member, own < last_tile)
        tl.store(tiles + 3 * own + 1, start + (own - first_tile) * tile_rows, own < last_tile)
        tl.store(tiles + 3 * own + 2, stop, own < last_tile)
