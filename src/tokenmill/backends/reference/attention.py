"""Attention, one query at a time."""

from dataclasses import replace

import numpy as np

from tokenmill.backends.batch_slices import window_starts
from tokenmill.backends.reference.cache_formats import as_cached
from tokenmill.backends.reference.run import Array, Run, softmax
from tokenmill.ir.arrays import F32
from tokenmill.ir.ops.attention import Attention, AttentionStyle
from tokenmill.ir.state import PAGE_TOKENS, KeysAndValues, pages_for

OPTIONS = (
    *(
        "bidirectional_mask",
        "cross_mask",
        "chunk_mask",
        "spans_mask",
        "windows_mask",
        "tree_mask",
        "indices_mask",
    ),
    *("window", "bidirectional_window", "sinks"),
    *("softcap", "slopes", "distance_bias", "sink_logits"),
    *("value_size", "values_in_keys", "no_cache", "store_only", "shared_cache", "output_rows"),
)


def page_shape(layer: KeysAndValues) -> tuple[int, ...]:
    """[place, head, the key and then the value]"""
    return PAGE_TOKENS, layer.heads, layer.head_size + layer.value_size


def attention(run: Run, op: Attention) -> Array:
    if op.style.mask == "windows":  # Each window is a sequence of its own.
        starts = window_starts(run.batch)
        run = replace(run, batch=replace(run.batch, row_starts=starts, past_lens=0 * starts[1:]))
    batch, style = run.batch, op.style
    asking = np.arange(len(batch.tokens)) if op.out.rows == "tokens" else batch.out_rows
    out = np.zeros((len(asking), op.out.width), np.float32)
    for sequence, rows in run.sequences():
        past = int(batch.past_lens[sequence])
        length = past + len(rows)
        cache, pages = _cache_of(run, op, sequence, length)
        if op.keys is not None:
            _store(run, op, rows, past, cache, pages)
        if op.queries is None:
            continue
        source = 0 if batch.source_lens is None else int(batch.source_lens[sequence])
        for row in np.flatnonzero(np.isin(asking, rows)):
            place = past + int(asking[row]) - rows.start
            given = np.zeros(0) if op.mask_input is None else run.read(op.mask_input)[row]
            if style.mask == "spans":
                given = batch.tokens[asking[row] : rows.stop]
            places = _visible_places(style, place, source, length, given)
            if not len(places):
                continue
            distances = np.arange(1 - len(places), 1) if style.mask == "tree" else places - place
            seen = cache[pages[places // PAGE_TOKENS], places % PAGE_TOKENS]
            query = run.read(op.queries)[row].reshape(-1, style.head_size)
            out[row] = _attend(run, style, query, seen, distances)
    return out


def _cache_of(run: Run, op: Attention, sequence: int, length: int) -> tuple[F32, Array]:
    """The layer's pages, and the sequence's block table. Without a slot, both are temporary."""
    if op.slot is not None:
        table = run.batch.block_tables[op.slot.group][sequence]
        return run.state[op.slot.group][op.slot.layer], table
    (layer,) = op.style.cache(op.kv_heads).layers
    assert isinstance(layer, KeysAndValues)
    pages = pages_for(length)
    return np.empty((pages, *page_shape(layer)), np.float32), np.arange(pages)


def _store(run: Run, op: Attention, rows: range, past: int, cache: F32, pages: Array) -> None:
    format = "f16" if op.slot is None else run.plan.state[op.slot.group].format
    style = op.style
    halves = (
        (op.keys, style.out_size if style.values_in_keys else 0, style.out_size),
        (op.values, style.out_size, style.head_size),
    )
    parts = [
        as_cached(run.read(value)[rows].reshape(len(rows), op.kv_heads, -1), format, *sizes)
        for value, *sizes in halves
        if value is not None
    ]
    stored, places = np.concatenate(parts, axis=2), past + np.arange(len(rows))
    cache[pages[places // PAGE_TOKENS], places % PAGE_TOKENS] = stored
    if op.slot is not None and run.batch.extra_pages is not None:
        extra = run.batch.extra_pages[op.slot.group, rows]
        own, _ = np.nonzero(extra >= 0)
        cache[extra[extra >= 0], places[own] % PAGE_TOKENS] = stored[own]


def _visible_places(
    style: AttentionStyle, place: int, source: int, length: int, mask_input: Array
) -> Array:
    """What the query at `place` sees of a sequence whose first `source` places are an encoder's.

    For the mask "spans", `mask_input` has the sequence's tokens from `place` on.
    """
    places, window = np.arange(length), style.window or length
    is_near = (abs(places - place) < window) | (places < style.sinks)
    is_earlier = (source <= places) & (places <= place)
    match style.mask:
        case "causal":
            is_seen = is_earlier & is_near
        case "bidirectional" | "windows":
            is_seen = is_near
        case "cross":
            is_seen = places < source
        case "chunk":
            is_seen = is_earlier & ((places // window == place // window) | (places < style.sinks))
        case "spans":
            end = place + np.logical_and.accumulate(mask_input < 0).sum()
            is_seen = (is_earlier & is_near) | ((place < places) & (places < end))
        case "tree":
            trunk, *ancestors = mask_input
            is_seen = is_earlier & ((places < trunk) | np.isin(places, [*ancestors, place]))
        case "indices":
            is_seen = is_earlier & np.isin(places, mask_input)
    return np.flatnonzero(is_seen)


def _attend(run: Run, style: AttentionStyle, query: F32, seen: F32, distances: Array) -> Array:
    """query: [head, head_size]; seen: [place, KV head, the key and then the value]."""
    heads, (count, kv_heads, _) = len(query), seen.shape
    keys = seen[..., : style.head_size]
    values = keys[..., : style.out_size] if style.values_in_keys else seen[..., style.head_size :]
    grouped = query.reshape(kv_heads, -1, style.head_size) * np.float32(style.scale)
    scores = (grouped @ keys.transpose(1, 2, 0)).reshape(heads, count)
    if style.softcap:
        scores = np.tanh(scores / style.softcap) * style.softcap
    if style.slopes:
        scores = scores + np.outer(style.slopes, distances)
    if bias := style.distance_bias:
        buckets = np.take(bias.buckets, distances + len(bias.buckets) // 2, mode="clip")
        scores = scores + run.weights[bias.weight].reshape(-1, heads)[buckets].T
    if style.sink_logits:
        scores = np.column_stack([scores, run.weights[style.sink_logits]])
    weights = softmax(scores)[:, :count].reshape(kv_heads, -1, count)
    return np.asarray(weights @ values.transpose(1, 0, 2)).ravel()
