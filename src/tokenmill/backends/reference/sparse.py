"""Compressed and sparse attention, one token at a time."""

from collections.abc import Iterator

import numpy as np

from tokenmill.backends.batch_slices import sequences_and_places
from tokenmill.backends.block_keys import block_ends, key_writes, pages_and_slots
from tokenmill.backends.reference.cache_formats import as_cached
from tokenmill.backends.reference.formulas import OPERATIONS
from tokenmill.backends.reference.run import Array, Run, softmax
from tokenmill.ir.arrays import F32, I32
from tokenmill.ir.ops.block_attention import BlockAttention
from tokenmill.ir.ops.compress import Compress
from tokenmill.ir.ops.indexer import Indexer


def _stored_and_seen(
    run: Run, op: Indexer | BlockAttention, window: int | None = None
) -> Iterator[tuple[int, I32, F32]]:
    """Stores the keys. Yields each token's place, then the places and the keys that it may see."""
    assert op.slot is not None
    batch, group = run.batch, op.slot.group
    cache, writes = run.state[group][op.slot.layer], key_writes(batch, group, op.stride)
    keys = run.read(op.keys)[writes.rows]
    format, size = run.plan.state[group].format, op.keys.width
    cache[writes.pages, writes.slots] = as_cached(keys, format, size, size)
    for sequence, place in zip(*sequences_and_places(batch), strict=True):
        ends = block_ends(place + 1 - window if window else 0, place + 1, op.stride)
        table = batch.block_tables[group][sequence]
        yield place, ends, cache[pages_and_slots(table, ends, op.stride)]


@OPERATIONS.runs(Indexer, "lists_blocks")
def _indexer(run: Run, op: Indexer) -> Array:
    out = np.full((len(run.batch.tokens), op.out.width), -1)
    for row, (place, ends, keys) in enumerate(_stored_and_seen(run, op)):
        by_head = np.maximum(keys @ run.read(op.queries)[row].reshape(-1, op.keys.width).T, 0)
        if op.head_weights is not None:
            by_head = by_head * run.read(op.head_weights)[row]
        chosen = np.sort(ends[np.argsort(-by_head.sum(axis=1), kind="stable")[: op.top_k]])
        if op.lists_blocks:
            whole = chosen[:, None] + np.arange(1 - op.stride, 1)
            chosen = np.append(whole, np.arange(len(ends) * op.stride, place + 1))
        out[row, : len(chosen)] = chosen
    return out


@OPERATIONS.runs(BlockAttention)
def _block_attention(run: Run, op: BlockAttention) -> Array:
    heads, results = op.head_count, []
    for row, (_, ends, keys) in enumerate(_stored_and_seen(run, op, op.window)):
        if op.places is not None:
            keys = keys[np.isin(ends, run.read(op.places)[row])]
        # What came before counts as one more key, with its own score and value for each head.
        if op.earlier is None:
            value, score = 0, run.weights[str(op.sink_logits)]
        else:
            earlier = run.read(op.earlier)[row].reshape(heads, -1)
            value, score = earlier[:, :-1], earlier[:, -1]
        queries = run.read(op.queries)[row].reshape(heads, -1) * np.float32(op.scale)
        scores = np.column_stack([score, queries @ keys.T])
        weights = softmax(scores)
        mixed = weights[:, :1] * value + weights[:, 1:] @ keys
        if op.is_continued:
            mixed = np.column_stack([mixed, np.logaddexp.reduce(scores, axis=1)])
        results.append(mixed.ravel())
    return np.array(results)


@OPERATIONS.runs(Compress)
def _compress(run: Run, op: Compress) -> Array:
    _, places = sequences_and_places(run.batch)
    width = op.out.width

    def step(state: F32, row: int) -> Array:
        phase = places[row] % op.stride
        if phase == 0:
            state[:] = np.hstack([np.zeros((3, width)), state])[:, : op.x.width]
        gates = np.zeros(op.x.width, np.float32) if op.gates is None else run.read(op.gates)[row]
        if op.bias is not None:
            gates = gates + run.weights[op.bias][phase]
        peak, total, sums = state
        earlier_peak = np.where(total == 0, gates, peak)
        peak[:] = np.maximum(earlier_peak, gates)
        kept, weight = np.exp(earlier_peak - peak), np.exp(gates - peak)
        total[:] = total * kept + weight
        sums[:] = sums * kept + weight * run.read(op.x)[row]
        return np.asarray((sums / total)[-width:])

    return run.scan(op, step)
