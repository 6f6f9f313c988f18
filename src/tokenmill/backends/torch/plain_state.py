"""Attention and the recurrences of one sequence, in plain torch."""

import math
from collections.abc import Sequence

import torch

from tokenmill.contracts.batch import PAGE_TOKENS
from tokenmill.ir import ops

# Bounds the memory of the scores.
_MOST_SCORES = 1 << 24


class Cache:
    """One layer's keys and values, each as [place, key or value, head, size]."""

    def __init__(self, tensors: Sequence[torch.Tensor], pages: torch.Tensor) -> None:
        self._tensors = tensors
        self._pages = pages

    def write(
        self, places: torch.Tensor, news: torch.Tensor, extra_pages: torch.Tensor | None
    ) -> None:
        """`extra_pages` is [row, page or -1], as in `Batch`."""
        stored = [news]
        if len(self._tensors) == 2:
            largest = news.abs().amax(dim=-1, keepdim=True)
            stored = [
                (news * torch.where(largest > 1e-30, 127 / largest, 0)).round(),
                largest / 127,
            ]
        for tensor, values in zip(self._tensors, stored, strict=True):
            tensor[self._at(places)] = values.to(tensor.dtype)
            if extra_pages is not None:
                rows, columns = (extra_pages >= 0).nonzero(as_tuple=True)
                pages, slots = extra_pages[rows, columns], places[rows] % PAGE_TOKENS
                tensor[pages, :, :, slots] = values[rows].to(tensor.dtype)

    def read(self, places: torch.Tensor) -> torch.Tensor:
        values, *scales = (tensor[self._at(places)].float() for tensor in self._tensors)
        return values * scales[0] if scales else values

    def _at(self, places: torch.Tensor) -> tuple[object, ...]:
        return self._pages[places // PAGE_TOKENS], slice(None), slice(None), places % PAGE_TOKENS


def attend(
    op: ops.Attention,
    queries: torch.Tensor,
    cache: Cache,
    past: int,
    source: int,
    biases: torch.Tensor | None,
) -> torch.Tensor:
    style, length = op.style, past + len(queries)
    heads = op.out.width // style.head_size
    step, results = max(1, _MOST_SCORES // (heads * length)), []
    for first in range(past, length, step):
        own = torch.arange(first, min(first + step, length), device=queries.device)
        # Places that no query sees may be in pages that another sequence has taken.
        spans = _seen_spans(style, first, first + len(own), source, length)
        places = torch.cat([torch.arange(a, max(a, b), device=own.device) for a, b in spans])
        keys, values = cache.read(places).unbind(1)
        shared = queries[own - past].view(len(own), op.kv_heads, -1, style.head_size) * style.scale
        scores = torch.einsum("qkgd,pkd->kgqp", shared, keys).flatten(0, 1)
        weights = _adjusted(scores, style, places, own, biases).softmax(dim=-1)
        mixed = torch.einsum("kgqp,pkd->qkgd", weights.unflatten(0, (op.kv_heads, -1)), values)
        results.append(mixed.flatten(1))
    return torch.cat(results)


def _seen_spans(
    style: ops.AttentionStyle, first: int, stop: int, source: int, length: int
) -> list[tuple[int, int]]:
    if style.reach != "causal":
        return [(0, length if style.reach == "whole" else source)]
    nearest = max(source, first + 1 - (style.window or length))
    return [(source, min(style.sinks, nearest)), (nearest, stop)]


def _adjusted(
    scores: torch.Tensor,
    style: ops.AttentionStyle,
    places: torch.Tensor,
    own: torch.Tensor,
    biases: torch.Tensor | None,
) -> torch.Tensor:
    distances = places - own[:, None]
    if style.softcap:
        scores = (scores / style.softcap).tanh() * style.softcap
    if style.slopes:
        scores = scores + scores.new_tensor(style.slopes)[:, None, None] * distances
    if style.distance_bias is not None and biases is not None:
        buckets = places.new_tensor(style.distance_bias.buckets)
        chosen = buckets[(distances + len(buckets) // 2).clamp(0, len(buckets) - 1)]
        scores = scores + biases.view(-1, len(scores))[chosen].permute(2, 0, 1)
    if style.reach != "causal":
        return scores
    is_hidden = distances > 0
    if style.window:
        is_hidden |= (distances <= -style.window) & (places >= style.sinks)
    return scores.masked_fill(is_hidden, -math.inf)


def convolve(x: torch.Tensor, earlier: torch.Tensor, taps: torch.Tensor | None) -> torch.Tensor:
    rows = torch.cat([earlier, x])
    earlier.copy_(rows[-len(earlier) :])
    if taps is None:
        return rows[:-1]
    return (rows.unfold(0, len(earlier) + 1, 1) * taps.view(x.shape[1], -1)).sum(dim=2)


def recur(
    op: ops.Recurrence, state: torch.Tensor, inputs: Sequence[torch.Tensor], gate: torch.Tensor
) -> torch.Tensor:
    """`inputs` are the queries, keys, values and decays, and `gate` the bonus or the strengths."""
    heads, results = len(state), []

    def by_key(vector: torch.Tensor) -> torch.Tensor:
        key_heads = vector.reshape(-1, op.key_size, 1)
        return key_heads.repeat_interleave(heads // len(key_heads), dim=0)

    for row, (query, key, value, decay) in enumerate(zip(*inputs, strict=True)):
        key, value = by_key(key), value.reshape(heads, 1, -1)
        if op.bonus is not None:
            seen = state + by_key(gate) * key * value
            state.mul_(by_key(decay)).add_(key * value)
        else:
            state.mul_(decay[:, None, None])
            missing = value - (key * state).sum(dim=1, keepdim=True)
            seen = state.add_(gate[row][:, None, None] * key * missing)
        results.append((by_key(query) * seen).sum(dim=1).flatten())
    return torch.stack(results)
