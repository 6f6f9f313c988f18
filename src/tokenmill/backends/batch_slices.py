"""Cuts a batch into smaller ones that give the same results when they run in order."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tokenmill.contracts.batch import NO_COPIES, Batch
from tokenmill.ir.arrays import I32
from tokenmill.ir.ops import Program
from tokenmill.ir.ops.attention import Attention


def rows_of(batch: Batch, start: int, stop: int) -> Batch:
    """The batch's rows from `start` up to `stop`. The caller does the page copies.

    The program must cache its keys and values, and have no recurrent state or chained rows.
    """
    starts = batch.row_starts
    first = int(np.searchsorted(starts, start, "right")) - 1
    own = slice(first, int(np.searchsorted(starts, stop, "left")))

    def part(values: I32 | None, cut: slice) -> I32 | None:
        return None if values is None else values[cut]

    rows = slice(start, stop)
    return replace(
        batch,
        tokens=batch.tokens[rows],
        positions=batch.positions[rows],
        row_starts=(starts[own.start : own.stop + 1].clip(start, stop) - start).astype(np.int32),
        past_lens=(batch.past_lens[own] + np.maximum(0, start - starts[own])).astype(np.int32),
        block_tables=tuple(table[own] for table in batch.block_tables),
        out_rows=batch.out_rows[(batch.out_rows >= start) & (batch.out_rows < stop)] - start,
        copies=NO_COPIES,
        inputs={name: values[rows] for name, values in batch.inputs.items()},
        token_types=part(batch.token_types, rows),
        adapters=part(batch.adapters, rows),
        source_lens=part(batch.source_lens, own),
        extra_pages=None if batch.extra_pages is None else batch.extra_pages[:, rows].copy(),
    )


def sequences_and_places(batch: Batch) -> tuple[I32, I32]:
    """For each row, its sequence and its place in that sequence's pages."""
    counts = np.diff(batch.row_starts)
    sequences = np.arange(len(counts), dtype=np.int32).repeat(counts)
    places = np.arange(len(sequences)) + (batch.past_lens - batch.row_starts[:-1])[sequences]
    return sequences, places.astype(np.int32)


def span_ends(batch: Batch) -> I32:
    """For each row, the row after the last that it sees under the mask "spans"."""
    goes_on = np.append((batch.tokens[:-1] < 0) & (batch.tokens[1:] < 0), False)
    goes_on[batch.row_starts[1:] - 1] = False
    last_rows = np.flatnonzero(~goes_on)
    return (last_rows[last_rows.searchsorted(np.arange(len(goes_on)))] + 1).astype(np.int32)


def window_starts(batch: Batch) -> I32:
    """The first row of each window of the mask "windows", then the number of rows."""
    if batch.token_types is None:
        return batch.row_starts
    changes = np.flatnonzero(np.diff(batch.token_types)) + 1
    return np.union1d(batch.row_starts, changes).astype(np.int32)


def middle_row(batch: Batch, program: Program) -> int | None:
    """Where to cut a batch in two, as near its middle as may be. None if it must stay whole."""
    rows = len(batch.tokens)
    has_spans = any(isinstance(op, Attention) and op.style.mask == "spans" for op in program.ops)
    cuts = np.unique(span_ends(batch))[:-1] if has_spans else np.arange(1, rows)
    return int(cuts[np.abs(cuts - rows // 2).argmin()]) if len(cuts) else None


def output_runs(batch: Batch) -> Iterator[tuple[int, int, slice]]:
    """The runs of `out_rows` at consecutive places, each with its sequence and first place."""
    sequences, places = (values[batch.out_rows] for values in sequences_and_places(batch))
    is_first = (np.diff(sequences, prepend=-1) != 0) | (np.diff(places, prepend=-1) != 1)
    for start, stop in pairwise([*np.flatnonzero(is_first).tolist(), len(places)]):
        yield int(sequences[start]), int(places[start]), slice(start, stop)
