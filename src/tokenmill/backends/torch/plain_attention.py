"""Attention in plain torch, one sequence at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise

import torch

from tokenmill.backends.batch_slices import output_runs, span_ends, window_starts
from tokenmill.backends.torch.run import Run
from tokenmill.backends.torch.state import StatePages
from tokenmill.ir.ops.attention import Attention, AttentionStyle
from tokenmill.ir.state import PAGE_TOKENS, pages_for

OPTIONS = (
    *("bidirectional_mask", "cross_mask", "spans_mask", "window", "bidirectional_window", "sinks"),
    "windows_mask",
    *("chunk_mask", "indices_mask", "softcap", "slopes", "distance_bias", "sink_logits"),
    *("value_size", "values_in_keys", "no_cache", "store_only", "shared_cache", "output_rows"),
)

MOST_FLOATS = 1 << 24
"""Bounds the scores, and the cached keys or values, that are held at once."""


class Cache:
    """One sequence's part of a layer. It has keys, and values unless they are a view of those."""

    def __init__(self, tensors: Sequence[torch.Tensor], pages: torch.Tensor) -> None:
        """`tensors` are a layer of `StatePages`."""
        has_scales = tensors[0].dtype == torch.int8
        halves = [half for tensor in tensors for half in tensor.unbind(1)]
        count = len(halves) // 2 if has_scales else len(halves)
        # For the keys and for the values: their elements, then any scales.
        self._halves = [halves[half::count] for half in range(count)]
        self._pages = pages

    def write(
        self, places: torch.Tensor, news: Sequence[torch.Tensor], extra_pages: torch.Tensor | None
    ) -> None:
        """`news` are [row, head, size]. `extra_pages` is [row, page or -1], as in `Batch`."""
        for tensors, new in zip(self._halves, news, strict=True):
            stored = quantized(new) if len(tensors) == 2 else [new]
            for tensor, values in zip(tensors, stored, strict=True):
                tensor[self._at(places)] = values.to(tensor.dtype)
                if extra_pages is not None:
                    rows, columns = (extra_pages >= 0).nonzero(as_tuple=True)
                    pages, slots = extra_pages[rows, columns], places[rows] % PAGE_TOKENS
                    tensor[pages, :, slots] = values[rows].to(tensor.dtype)

    def keys(self, places: torch.Tensor) -> torch.Tensor:
        """[*places.shape, head, size]"""
        return widened(self._halves[0], self._at(places))

    def values(self, places: torch.Tensor, size: int) -> torch.Tensor:
        return widened(self._halves[-1], self._at(places))[..., :size]

    def _at(self, places: torch.Tensor) -> tuple[object, ...]:
        return self._pages[places // PAGE_TOKENS], slice(None), places % PAGE_TOKENS


def quantized(heads: torch.Tensor) -> list[torch.Tensor]:
    largest = heads.abs().amax(dim=-1, keepdim=True)
    return [(heads * torch.where(largest > 1e-30, 127 / largest, 0)).round(), largest / 127]


def widened(tensors: Sequence[torch.Tensor], index: tuple[object, ...]) -> torch.Tensor:
    """Part of a cache in float32. `tensors` are its elements, then any scales."""
    elements, *scales = (tensor[index].float() for tensor in tensors)
    return elements * scales[0] if scales else elements


def attention(run: Run, op: Attention) -> torch.Tensor:
    if op.out.rows == "outputs":
        return _attend_from_output_rows(run, op)
    if op.style.mask == "windows":
        op = replace(op, style=replace(op.style, mask="bidirectional"))
        windows = pairwise(window_starts(run.inputs.batch).tolist())
        return torch.cat([_store_and_attend(run, op, 0, slice(*ends)) for ends in windows])
    return torch.cat([_store_and_attend(run, op, *own) for own in run.sequences()])


def _attend_from_output_rows(run: Run, op: Attention) -> torch.Tensor:
    assert op.slot and op.queries
    batch, layer = run.inputs.batch, run.model.state[op.slot.group].layers[op.slot.layer]
    queries = run.read(op.queries).unflatten(1, (op.kv_heads, -1, op.style.head_size))
    out = queries.new_empty((len(queries), op.out.width))
    for sequence, place, rows in output_runs(batch):
        cache = Cache(layer, run.inputs.table(op.slot.group)[sequence])
        source = 0 if batch.source_lens is None else int(batch.source_lens[sequence])
        out[rows] = _attend(run, op.style, queries[rows], cache, place, source)
    return out


def _store_and_attend(run: Run, op: Attention, sequence: int, rows: slice) -> torch.Tensor:
    batch, places = run.inputs.batch, run.inputs.arrays["places"][rows]
    if op.slot is None:
        places = places - places[0]
        pages = torch.arange(pages_for(len(places)), device=places.device)
        (layer,) = StatePages(op.style.cache(op.kv_heads), len(pages), places.device).layers
    else:
        layer = run.model.state[op.slot.group].layers[op.slot.layer]
        pages = run.inputs.table(op.slot.group)[sequence]
    cache = Cache(layer, pages)
    if op.keys is not None:
        stored = filter(None, (op.keys, op.values))
        news = [run.read(value, rows).unflatten(1, (op.kv_heads, -1)) for value in stored]
        extra = None if op.slot is None else run.inputs.extra_pages(op.slot.group)
        cache.write(places, news, None if extra is None else extra[rows])
    if op.queries is None:
        return places.new_zeros((len(places), op.out.width), dtype=torch.float32)
    queries = run.read(op.queries, rows).unflatten(1, (op.kv_heads, -1, op.style.head_size))
    source = 0 if batch.source_lens is None else int(batch.source_lens[sequence])
    if op.mask_input is not None:
        indices = run.held(op.mask_input)[rows]
        return _attend_sparsely(run, op.style, queries, cache, places, source, indices)
    past, ends = int(batch.past_lens[sequence]), None
    if op.style.mask == "spans" and batch.tokens[rows].min() < 0:
        ends = (span_ends(batch)[rows] + past - rows.start).tolist()
    return _attend(run, op.style, queries, cache, past, source, ends)


def _attend(
    run: Run,
    style: AttentionStyle,
    queries: torch.Tensor,
    cache: Cache,
    past: int,
    source: int,
    ends: Sequence[int] | None = None,
) -> torch.Tensor:
    """queries: [row, KV head, shared head, size]. Within spans, each sees up to its `ends`."""
    length, heads = past + len(queries), queries.shape[1:3]
    biases = run.vector(style.distance_bias.weight if style.distance_bias else None)
    step, results = max(1, MOST_FLOATS // (heads.numel() * length)), []
    slab_places = max(1, MOST_FLOATS // (heads[0] * style.head_size))
    for first in range(past, length, step):
        own = torch.arange(first, min(first + step, length), device=queries.device)
        # Places that no query sees may be in pages that another sequence has taken.
        spans = _seen_spans(style, first, first + len(own), source, length)
        last = own
        if ends is not None:
            own_ends = ends[first - past :][: len(own)]
            spans[-1], last = (spans[-1][0], own_ends[-1]), own.new_tensor(own_ends) - 1
        places = torch.cat([torch.arange(a, max(a, b), device=own.device) for a, b in spans])
        slabs, scaled = places.split(slab_places), queries[own - past] * style.scale
        scores = _scores(scaled, cache, slabs)
        scores = _adjusted(_capped(style, scores.flatten(0, 1)), style, places, own, last, biases)
        weights = _softmax(run, style, scores).unflatten(0, heads)
        terms = (
            torch.einsum("kgqp,pkd->qkgd", part, cache.values(slab, style.out_size))
            for part, slab in zip(weights.split(slab_places, dim=3), slabs, strict=True)
        )
        results.append(reduce(torch.add, terms).flatten(1))
    return torch.cat(results)


def _scores(queries: torch.Tensor, cache: Cache, slabs: Sequence[torch.Tensor]) -> torch.Tensor:
    """[KV head, shared head, row, place]. Only one slab of places has its keys widened at once."""
    parts = [torch.einsum("qkgd,pkd->kgqp", queries, cache.keys(slab)) for slab in slabs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=3)


def _attend_sparsely(
    run: Run,
    style: AttentionStyle,
    queries: torch.Tensor,
    cache: Cache,
    places: torch.Tensor,
    source: int,
    indices: torch.Tensor,
) -> torch.Tensor:
    """Each query reads only the places that are listed for it, so the context costs nothing."""
    heads, indices = queries.shape[1:3], indices.sort(dim=1).values
    is_seen = (indices >= source) & (indices <= places[:, None])
    is_seen[:, 1:] &= indices[:, 1:] != indices[:, :-1]
    indices = torch.where(is_seen, indices, places[:, None])  # Its own place has been written.
    step = max(1, MOST_FLOATS // (indices.shape[1] * heads[0] * (style.head_size + heads[1])))
    results = []
    for own, chosen, seen in zip(
        *(x.split(step) for x in (queries, indices, is_seen)), strict=True
    ):
        keys = cache.keys(chosen)
        values = keys if style.values_in_keys else cache.values(chosen, style.out_size)
        scores = torch.einsum("qkgd,qpkd->kgqp", own * style.scale, keys).flatten(0, 1)
        weights = _softmax(run, style, _capped(style, scores).masked_fill(~seen, -math.inf))
        weights = weights.masked_fill(~seen, 0).unflatten(0, heads)
        mixed = torch.einsum("kgqp,qpkd->qkgd", weights, values[..., : style.out_size])
        results.append(mixed.flatten(1))
    return torch.cat(results)


def _capped(style: AttentionStyle, scores: torch.Tensor) -> torch.Tensor:
    return (scores / style.softcap).tanh() * style.softcap if style.softcap else scores


def _softmax(run: Run, style: AttentionStyle, scores: torch.Tensor) -> torch.Tensor:
    """scores: [head, query, place]."""
    if (sinks := run.vector(style.sink_logits)) is None:
        return scores.softmax(dim=-1)
    column = sinks[:, None, None].expand(-1, scores.shape[1], 1)
    return torch.cat([scores, column], dim=-1).softmax(dim=-1)[..., :-1]


def _seen_spans(
    style: AttentionStyle, first: int, stop: int, source: int, length: int
) -> list[tuple[int, int]]:
    """The places that some query from `first` up to `stop` sees."""
    if style.mask == "cross":
        return [(0, source)]
    window = style.window or length
    furthest = min(length, max(stop - 1 + window, style.sinks))
    start, end = (0, furthest) if style.mask == "bidirectional" else (source, stop)
    nearest = max(start, first // window * window if style.mask == "chunk" else first + 1 - window)
    return [(start, min(style.sinks, nearest)), (nearest, end)]


def _adjusted(
    scores: torch.Tensor,
    style: AttentionStyle,
    places: torch.Tensor,
    own: torch.Tensor,
    last: torch.Tensor,
    biases: torch.Tensor | None,
) -> torch.Tensor:
    """`own` has each query's place, and `last` the last that a causal mask lets it see."""
    distances = places - own[:, None]
    if style.slopes:
        scores = scores + scores.new_tensor(style.slopes)[:, None, None] * distances
    if style.distance_bias is not None and biases is not None:
        buckets = places.new_tensor(style.distance_bias.buckets)
        chosen = buckets[(distances + len(buckets) // 2).clamp(0, len(buckets) - 1)]
        scores = scores + biases.view(-1, len(scores))[chosen].permute(2, 0, 1)
    if style.mask in ("causal", "chunk", "spans"):
        scores = scores.masked_fill(places > last[:, None], -math.inf)
    if style.window:
        is_far = (-distances if style.mask == "spans" else distances.abs()) >= style.window
        if style.mask == "chunk":
            is_far = places // style.window != own[:, None] // style.window
        scores = scores.masked_fill(is_far & (places >= style.sinks), -math.inf)
    return scores
