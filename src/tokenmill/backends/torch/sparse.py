"""Compressed and sparse attention in plain torch, one sequence at a time."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from tokenmill.backends.block_keys import block_ends, key_writes
from tokenmill.backends.torch.plain import OPERATIONS
from tokenmill.backends.torch.plain_attention import MOST_FLOATS, quantized, widened
from tokenmill.backends.torch.run import Run
from tokenmill.ir.ops.block_attention import BlockAttention
from tokenmill.ir.ops.compress import Compress
from tokenmill.ir.ops.indexer import Indexer
from tokenmill.ir.state import PAGE_TOKENS

# The indexer scores so many keys at once.
_SLAB_KEYS = 8192


class _Span(NamedTuple):
    """Consecutive rows of one sequence."""

    rows: slice
    places: torch.Tensor
    """[row, 1]"""
    key_places: torch.Tensor
    """The places of the keys that any row of the sequence may see."""
    keys_at: Callable[[torch.Tensor], torch.Tensor]


def _stored_spans(
    run: Run,
    op: Indexer | BlockAttention,
    floats_per_row: Callable[[int], int],
    window: int | None = None,
) -> Iterator[_Span]:
    """Stores the batch's keys, then goes through its rows. `floats_per_row` takes a key count."""
    assert op.slot is not None
    batch, group, upload = run.inputs.batch, op.slot.group, run.model.target.upload
    cache = run.model.state[group].layers[op.slot.layer]
    written, pages, slots = map(upload, key_writes(batch, group, op.stride))
    news = run.read(op.keys)[written]
    parts = quantized(news) if len(cache) == 2 else [news]
    for tensor, part in zip(cache, parts, strict=True):
        tensor[pages, slots] = part.to(tensor.dtype)

    def keys_at(table: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        return widened(cache, (table[places // PAGE_TOKENS], places % PAGE_TOKENS // op.stride))

    for sequence, rows in run.sequences():
        past = int(batch.past_lens[sequence])
        length = past + rows.stop - rows.start
        ends = upload(block_ends(past + 1 - window if window else 0, length, op.stride))
        own_keys = partial(keys_at, run.inputs.table(group)[sequence])
        step = max(1, MOST_FLOATS // max(1, floats_per_row(len(ends))))
        for first in range(rows.start, rows.stop, step):
            own = slice(first, min(first + step, rows.stop))
            yield _Span(own, run.inputs.arrays["places"][own, None], ends, own_keys)


def _scores(
    run: Run, op: Indexer | BlockAttention, span: _Span, keys: torch.Tensor
) -> torch.Tensor:
    """[row, head, key], from keys of [key, size], or each row's own of [row, key, size]."""
    return run.read(op.queries, span.rows).unflatten(1, (-1, op.keys.width)) @ keys.mT


@OPERATIONS.runs(Indexer, "lists_blocks")
def _indexer(run: Run, op: Indexer) -> torch.Tensor:
    heads = op.queries.width // op.keys.width
    # Sorting a score takes about the room of eight.
    spans = _stored_spans(run, op, lambda keys: max(8 * keys, heads * min(keys, _SLAB_KEYS)))
    return torch.cat([_chosen_places(run, op, span) for span in spans])


def _chosen_places(run: Run, op: Indexer, span: _Span) -> torch.Tensor:
    def score(places: torch.Tensor) -> torch.Tensor:
        by_head = _scores(run, op, span, span.keys_at(places)).relu()
        if op.head_weights is not None:
            by_head = by_head * run.read(op.head_weights, span.rows)[..., None]
        return by_head.sum(dim=1)

    scores = torch.cat([score(slab) for slab in span.key_places.split(_SLAB_KEYS)], dim=1)
    scores = scores.masked_fill(span.key_places > span.places, -math.inf)
    chosen = span.key_places[scores.argsort(descending=True, stable=True)[:, : op.top_k]]
    beyond = torch.iinfo(torch.int32).max // 2
    chosen = chosen.masked_fill(chosen > span.places, beyond)
    chosen = functional.pad(chosen, (0, op.top_k - chosen.shape[1]), value=beyond)
    if op.lists_blocks:
        offsets = torch.arange(op.stride, device=chosen.device)
        unfinished = (span.places + 1) // op.stride * op.stride + offsets[:-1]
        chosen = torch.cat([(chosen[..., None] - offsets).flatten(1), unfinished], dim=1)
    chosen = chosen.sort().values
    return chosen.masked_fill(chosen > span.places, -1).int()


@OPERATIONS.runs(BlockAttention)
def _block_attention(run: Run, op: BlockAttention) -> torch.Tensor:
    def floats_per_row(keys: int) -> int:
        if op.places is None:
            return op.head_count * keys
        return op.places.width * (op.head_count + op.keys.width)

    spans = _stored_spans(run, op, floats_per_row, op.window)
    return torch.cat([_attend(run, op, span) for span in spans])


def _seen_keys(run: Run, op: BlockAttention, span: _Span) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys that the rows may see, and [row, key] whether each row does."""
    places = span.key_places if op.places is None else run.held(op.places)[span.rows]
    distances = span.places - places
    is_seen = (distances >= 0) & (distances < (op.window or math.inf))
    if op.places is None:
        return span.keys_at(places), is_seen
    is_seen &= (places >= 0) & ((places + 1) % op.stride == 0)
    # A row's own page stands in for the others. It may hold a stale NaN, which no weight cancels.
    keys = span.keys_at(torch.where(is_seen, places, span.places))
    return keys.masked_fill_(~is_seen[..., None], 0), is_seen


def _attend(run: Run, op: BlockAttention, span: _Span) -> torch.Tensor:
    keys, is_seen = _seen_keys(run, op, span)
    scores = (_scores(run, op, span, keys) * op.scale).masked_fill(~is_seen[:, None], -math.inf)
    if op.earlier is None:
        sinks = run.model.weights.vectors[str(op.sink_logits)]
        earlier = functional.pad(sinks[:, None], (op.keys.width, 0)).expand(len(scores), -1, -1)
    else:
        earlier = run.read(op.earlier, span.rows).unflatten(1, (op.head_count, -1))
    scores = torch.cat([earlier[..., -1:], scores], dim=2)
    weights = scores.softmax(dim=2)
    mixed = weights[..., :1] * earlier[..., :-1] + weights[..., 1:] @ keys
    if op.is_continued:
        mixed = torch.cat([mixed, scores.logsumexp(dim=2, keepdim=True)], dim=2)
    return mixed.flatten(1)


@OPERATIONS.runs(Compress)
def _compress(run: Run, op: Compress) -> torch.Tensor:
    run.inputs.require_host()
    x, phases = run.read(op.x), run.inputs.arrays["places"] % op.stride
    gates = torch.zeros_like(x) if op.gates is None else run.read(op.gates)
    if op.bias is not None:
        (bias,) = run.model.weights.matrices[op.bias]
        gates = gates + bias.values(phases).float()
    starts_block, width = (phases == 0).tolist(), op.out.width

    def step(state: torch.Tensor, row: int) -> torch.Tensor:
        if starts_block[row]:
            state.copy_(functional.pad(state, (width, 0))[:, : op.x.width])
        peak, total, sums = state
        earlier_peak = torch.where(total == 0, gates[row], peak)
        peak.copy_(torch.maximum(earlier_peak, gates[row]))
        kept, weight = (earlier_peak - peak).exp(), (gates[row] - peak).exp()
        total.mul_(kept).add_(weight)
        sums.mul_(kept).add_(weight * x[row])
        return (sums / total)[-width:]

    def advance(state: torch.Tensor, rows: slice) -> torch.Tensor:
        return torch.stack([step(state, row) for row in range(rows.start, rows.stop)])

    return run.scan(op, advance)
