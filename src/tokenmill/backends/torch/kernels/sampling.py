"""Draws a token from each row, and lists its likeliest tokens, without sorting the vocabulary.

One pass copies the few tokens that can pass a row's filters. Each gets a key, by which the likelier
and then the earlier token is the greater. Every cut in the sorted order, the draw too, is then a
search for the key at which a count or a mass is reached. One program takes a row, so no sum depends
on the other rows.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from tokenmill.contracts.sampling import GREEDY_TEMPERATURE, INVALID_LOGITS

RULES = ("temperature", "top_k", "top_p", "min_p", "typical_p")
"""The columns of a row's rules, which its uniform number follows."""
_LANES = 4096
_WARPS = 16
_GREEDY = tl.constexpr(float(np.float32(GREEDY_TEMPERATURE)))
_INVALID = tl.constexpr(INVALID_LOGITS)
# A search reads so many candidates at once, and compares them with so many keys.
_CANDIDATES = tl.constexpr(512)
_PIVOTS = tl.constexpr(16)
_GROUPS = tl.constexpr(64)
# A key's low bits hold the token.
_TOKENS = tl.constexpr(1 << 24)
_BEYOND = tl.constexpr(1 << 56)


def _lanes_of(logits: torch.Tensor) -> int:
    assert logits.shape[1] <= _TOKENS.value
    return int(min(_LANES, max(_GROUPS.value, triton.next_power_of_2(logits.shape[1]))))


def draw(logits: torch.Tensor, rules: torch.Tensor) -> torch.Tensor:
    """`rules` are in float64. A row with a NaN, or no finite maximum, gets `INVALID_LOGITS`."""
    out = logits.new_empty(len(logits), dtype=torch.int64)
    _draw[(len(logits),)](
        logits,
        rules,
        logits.new_empty(logits.shape, dtype=torch.int64),
        logits.new_empty(logits.shape, dtype=torch.float32),
        out,
        logits.stride(0),
        SIZE=logits.shape[1],
        LANES=_lanes_of(logits),
        num_warps=_WARPS,
    )
    return out


def score(logits: torch.Tensor, tokens: torch.Tensor, most: int) -> list[torch.Tensor]:
    """Each row's token and then its `most` likeliest, and their log probabilities."""
    listed = tokens.new_empty((len(logits), 1 + most))
    logprobs = torch.empty_like(listed, dtype=torch.float32)
    _score[(len(logits),)](
        logits,
        tokens,
        logits.new_empty(logits.shape, dtype=torch.int64),
        listed,
        logprobs,
        logits.stride(0),
        most,
        SIZE=logits.shape[1],
        LANES=_lanes_of(logits),
        num_warps=_WARPS,
    )
    return [listed, logprobs]


@triton.jit
def _logits(row: tl.tensor, start: int, SIZE: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    tokens = start + tl.arange(0, LANES)
    return tl.load(row + tokens, tokens < SIZE, float("-inf")).to(tl.float32)


@triton.jit
def _best_of_lanes(
    row: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The highest logit that each lane reads, and its first token. A NaN counts as infinite."""
    best, tokens = tl.full((LANES,), float("-inf"), tl.float32), tl.zeros((LANES,), tl.int32)
    for start in range(0, SIZE, LANES):
        values = _logits(row, start, SIZE, LANES)
        values = tl.where(values == values, values, float("inf"))
        tokens = tl.where(values > best, start + tl.arange(0, LANES), tokens)
        best = tl.where(values > best, values, best)
    return best, tokens


@triton.jit
def _mass(
    row: tl.tensor, highest: tl.tensor, rate: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    masses = tl.zeros((LANES,), tl.float32)
    for start in range(0, SIZE, LANES):
        masses += tl.exp((_logits(row, start, SIZE, LANES) - highest) * rate)
    return tl.sum(masses.to(tl.float64))


@triton.jit
def _floor_of_top(best: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A logit that `count` tokens reach: the lowest of the maxima of at least so many groups."""
    of_groups = tl.min(tl.max(tl.reshape(best, (best.shape[0] // _GROUPS, _GROUPS)), 0))
    of_lanes = tl.where(count <= best.shape[0], tl.min(best), float("-inf"))
    return tl.where(count <= _GROUPS, of_groups, of_lanes)


@triton.jit
def _ordered(values: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, in which the two zeros are equal."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@triton.jit
def _token_of(key: tl.tensor) -> tl.tensor:
    return _TOKENS - 1 - (key & (_TOKENS - 1))


@triton.jit
def _collect(
    row: tl.tensor, floor: tl.tensor, keys: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Writes the keys of the tokens whose logits reach `floor`, and returns their number."""
    counts = tl.zeros((LANES,), tl.int32)
    for start in range(0, SIZE, LANES):
        is_kept = _logits(row, start, SIZE, LANES) >= floor
        counts += (is_kept & (start + tl.arange(0, LANES) < SIZE)).to(tl.int32)
    places = tl.cumsum(counts, 0) - counts  # Each lane writes a run of its own.
    for start in range(0, SIZE, LANES):
        values, tokens = _logits(row, start, SIZE, LANES), start + tl.arange(0, LANES)
        is_kept = (values >= floor) & (tokens < SIZE)
        tl.store(keys + places, _ordered(values) * _TOKENS + (_TOKENS - 1 - tokens), is_kept)
        places += is_kept.to(tl.int32)
    tl.debug_barrier()
    return tl.sum(counts)


@triton.jit
def _candidates(
    keys: tl.tensor, weights: tl.tensor, count: tl.tensor, start: int, mean: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Some keys and weights. With a `mean`, the greater key has its log weight nearer to that."""
    own = start + tl.arange(0, _CANDIDATES)
    weight = tl.load(weights + own, own < count, 0.0)
    if mean is None:
        key = tl.load(keys + own, own < count, 0)
    else:
        key = -_ordered(tl.abs(_logarithm(weight) - mean))
    return key, weight


@triton.jit
def _logarithm(weights: tl.tensor) -> tl.tensor:
    return tl.log(tl.where(weights > 0, weights, 1.0))


@triton.jit
def _cut(
    keys: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    mean: tl.tensor,
    wanted: tl.tensor,
    COUNTS: tl.constexpr,
) -> tl.tensor:
    """The greatest key from which on the weights, or with COUNTS their number, reach `wanted`.

    It is the key of a candidate with a weight: the least one, if they never do.
    """
    low, high = tl.full((), _BEYOND, tl.int64), tl.full((), -_BEYOND, tl.int64)
    for start in range(0, count, _CANDIDATES):
        key, weight = _candidates(keys, weights, count, start, mean)
        low = tl.minimum(low, tl.min(tl.where(weight > 0, key, _BEYOND)))
        high = tl.maximum(high, tl.max(tl.where(weight > 0, key, -_BEYOND)))
    while low < high:
        step = (high - low) // _PIVOTS + 1
        pivots = low + step * tl.arange(0, _PIVOTS)
        sums = tl.zeros((_PIVOTS, _CANDIDATES), tl.float32)
        for start in range(0, count, _CANDIDATES):
            key, weight = _candidates(keys, weights, count, start, mean)
            if COUNTS:
                weight = (weight > 0).to(tl.float32)
            sums += tl.where(key[None, :] >= pivots[:, None], weight[None, :], 0.0)
        totals = tl.sum(sums, 1)
        low = tl.max(tl.where((totals > 0) & (totals.to(tl.float64) >= wanted), pivots, low))
        high = tl.minimum(high, low + step - 1)
    return low


@triton.jit
def _keep(
    keys: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    mean: tl.tensor,
    least_key: tl.tensor,
    least_weight: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Zeroes the weights of the others. Returns the mass that is left, and its mean log weight."""
    masses, logarithms = tl.zeros((_CANDIDATES,), tl.float32), tl.zeros((_CANDIDATES,), tl.float32)
    tl.debug_barrier()
    for start in range(0, count, _CANDIDATES):
        key, weight = _candidates(keys, weights, count, start, mean)
        weight = tl.where((key >= least_key) & (weight >= least_weight), weight, 0.0)
        own = start + tl.arange(0, _CANDIDATES)
        tl.store(weights + own, weight, own < count)
        masses += weight
        logarithms += weight * _logarithm(weight)
    tl.debug_barrier()
    mass = tl.sum(masses)
    return mass.to(tl.float64), tl.sum(logarithms) / tl.maximum(mass, 1e-30)


@triton.jit
def _draw_filtered(
    row: tl.tensor,
    rules: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    best: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    temperature, top_k, top_p = tl.load(rules), tl.load(rules + 1), tl.load(rules + 2)
    min_p, typical_p = tl.load(rules + 3).to(tl.float32), tl.load(rules + 4)
    highest, rate = tl.max(best), (1 / temperature).to(tl.float32)
    mass = tl.full((), 0, tl.float64)
    if top_k > 0:
        least_weight, floor = tl.full((), 0, tl.float32), _floor_of_top(best, top_k)
    else:
        # All tokens below this weight together have less than the mass that top-p leaves out.
        mass = _mass(row, highest, rate, SIZE, LANES)
        least_weight = tl.maximum(((1 - top_p) * mass / SIZE).to(tl.float32), min_p)
        floor = tl.full((), float("-inf"), tl.float32)
    reach = (tl.log(tl.maximum(least_weight, 1e-37)) - 0.01) / rate
    count = _collect(row, tl.maximum(floor, highest + reach), keys, SIZE, LANES)
    for start in range(0, count, _CANDIDATES):
        own = start + tl.arange(0, _CANDIDATES)
        values = tl.load(row + _token_of(tl.load(keys + own, own < count, 0)), own < count, highest)
        tl.store(weights + own, tl.exp((values.to(tl.float32) - highest) * rate), own < count)
    tl.debug_barrier()

    least_key = tl.full((), -_BEYOND, tl.int64)
    if top_k > 0:
        top_key = _cut(keys, weights, count, None, top_k, True)
        mass, _ = _keep(keys, weights, count, None, top_key, 0.0)
    if top_p < 1:
        least_key = _cut(keys, weights, count, None, top_p * mass, False)
    mass, mean = _keep(keys, weights, count, None, least_key, min_p)
    if typical_p > 0:
        least_key = _cut(keys, weights, count, mean, typical_p * mass, False)
        mass, mean = _keep(keys, weights, count, mean, least_key, 0.0)
    return _token_of(_cut(keys, weights, count, None, tl.load(rules + 5) * mass, False))


@triton.jit
def _draw_from_all(
    row: tl.tensor, rules: tl.tensor, highest: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """In the order of the vocabulary. It is SIZE where rounding leaves no token past the draw."""
    rate = (1 / tl.load(rules)).to(tl.float32)
    left = tl.load(rules + 5) * _mass(row, highest, rate, SIZE, LANES)
    drawn, start = tl.full((), SIZE, tl.int32), tl.full((), 0, tl.int32)
    while (drawn == SIZE) & (start < SIZE):
        weights = tl.exp((_logits(row, start, SIZE, LANES) - highest) * rate)
        mass = tl.sum(weights).to(tl.float64)
        if mass > left:
            is_past = (tl.cumsum(weights.to(tl.float64), 0) > left) & (weights > 0)
            drawn = tl.min(tl.where(is_past, start + tl.arange(0, LANES), SIZE))
        left -= mass
        start += LANES
    return drawn


@triton.jit(do_not_specialize=["all_rules"])
def _draw(
    logits: tl.tensor,
    all_rules: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    stride: int,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, rules = logits + index * stride, all_rules + 6 * index
    best, tokens = _best_of_lanes(row, SIZE, LANES)
    highest = tl.max(best)
    token = tl.min(tl.where(best == highest, tokens, SIZE - 1)).to(tl.int64)
    is_valid = tl.abs(highest) < float("inf")
    if (tl.load(rules) >= _GREEDY) & is_valid:
        has_filter = (tl.load(rules + 1) > 0) | (tl.load(rules + 2) < 1)
        if has_filter | (tl.load(rules + 3) > 0) | (tl.load(rules + 4) > 0):
            own = index * SIZE
            drawn = _draw_filtered(row, rules, keys + own, weights + own, best, SIZE, LANES)
        else:
            drawn = _draw_from_all(row, rules, highest, SIZE, LANES).to(tl.int64)
        token = tl.where(drawn < SIZE, drawn, token)
    tl.store(out + index, tl.where(is_valid, token, _INVALID))


@triton.jit(do_not_specialize=["tokens", "most"])
def _score(
    logits: tl.tensor,
    tokens: tl.tensor,
    all_keys: tl.tensor,
    listed: tl.tensor,
    logprobs: tl.tensor,
    stride: int,
    most: int,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, keys, first = logits + index * stride, all_keys + index * SIZE, index * (1 + most)
    best, _ = _best_of_lanes(row, SIZE, LANES)
    highest = tl.max(best)
    shift = tl.log(_mass(row, highest, 1.0, SIZE, LANES).to(tl.float32))
    count = 0
    if most > 0:
        count = _collect(row, _floor_of_top(best, most), keys, SIZE, LANES)
    token, bound = tl.maximum(tl.load(tokens + index), 0), tl.full((), _BEYOND, tl.int64)
    for rank in range(1 + most):
        tl.store(listed + first + rank, token)
        tl.store(logprobs + first + rank, tl.load(row + token).to(tl.float32) - highest - shift)
        greatest = tl.full((_CANDIDATES,), -_BEYOND, tl.int64)
        for start in range(0, count, _CANDIDATES):
            own = start + tl.arange(0, _CANDIDATES)
            key = tl.load(keys + own, own < count, -_BEYOND)
            greatest = tl.maximum(greatest, tl.where(key < bound, key, -_BEYOND))
        bound = tl.max(greatest)
        token = tl.minimum(_token_of(bound), SIZE - 1)
