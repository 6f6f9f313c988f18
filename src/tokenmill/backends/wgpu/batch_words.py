"""A batch as the one array of integers that batch.wgsl reads.

It begins with a header, in which `WORDS` names the places:

- The slice's first token and the token after its last, and the same two for its output rows.
- A zero, which stands for the first row of a buffer that holds the whole batch.
- Where the tokens' records begin. Each has `TOKEN_FIELDS`.
- Where the output rows begin. They end with the number of tokens.
- For each state group: the start and the width of its block tables, and those of its extra pages.

The table of a recurrent group has two pages: the sequence's own, and the one to read or -1.
"""

from collections.abc import Sequence

import numpy as np

from tokenmill.backends.batch_slices import sequences_and_places, span_ends, window_starts
from tokenmill.contracts.batch import Batch
from tokenmill.ir.arrays import I32
from tokenmill.ir.state import StateKind, pages_for

WORDS = {"tokens": 0, "outputs": 2, "zero": 4, "tokens_at": 5, "outputs_at": 6, "groups_at": 7}
TOKEN_FIELDS = (
    "token",
    "position",
    "token_type",
    "adapter",
    "place",
    "source_len",
    "sequence",
    "sequence_start",
    "sequence_stop",
    "span_stop",
    "window_start",
    "window_stop",
)
"""A start is a row of the batch, and a stop is the row after the last."""


def batch_words(batch: Batch, kinds: Sequence[StateKind]) -> I32:
    """The executor fills in the slice."""
    sections = [_token_records(batch), np.append(batch.out_rows, len(batch.tokens))]
    for group, kind in enumerate(kinds[: len(batch.block_tables)]):
        sections += (_recurrent_pages if kind == "recurrent" else _cache_pages)(batch, group)
    header = np.zeros(WORDS["groups_at"] + 4 * len(kinds), np.int32)
    starts = len(header) + np.cumsum([0, *(section.size for section in sections)])
    header[[WORDS["tokens_at"], WORDS["outputs_at"]]] = starts[:2]
    for index, table in enumerate(sections[2:]):
        at = WORDS["groups_at"] + 2 * index
        header[at : at + 2] = starts[2 + index], table.shape[1]
    return np.concatenate([header, *(section.ravel() for section in sections)], dtype=np.int32)


def longest_context(batch: Batch) -> int:
    return int((batch.past_lens + np.diff(batch.row_starts)).max())


def _token_records(batch: Batch) -> I32:
    sequences, places = sequences_and_places(batch)
    windows = window_starts(batch)
    lengths = np.diff(windows)
    fields = {
        "token": batch.tokens,
        "position": batch.positions,
        "token_type": 0 if batch.token_types is None else batch.token_types,
        "adapter": -1 if batch.adapters is None else batch.adapters,
        "place": places,
        "source_len": 0 if batch.source_lens is None else batch.source_lens[sequences],
        "sequence": sequences,
        "sequence_start": batch.row_starts[sequences],
        "sequence_stop": batch.row_starts[sequences + 1],
        "span_stop": span_ends(batch),
        "window_start": windows[:-1].repeat(lengths),
        "window_stop": windows[1:].repeat(lengths),
    }
    records = np.empty((len(batch.tokens), len(TOKEN_FIELDS)), np.int32)
    for column, name in enumerate(TOKEN_FIELDS):
        records[:, column] = fields[name]
    return records


def _cache_pages(batch: Batch, group: int) -> list[I32]:
    tables = batch.block_tables[group][:, : pages_for(longest_context(batch))]
    if batch.extra_pages is None:
        return [tables, np.zeros((0, 0), np.int32)]
    return [tables, batch.extra_pages[group]]


def _recurrent_pages(batch: Batch, group: int) -> list[I32]:
    own = read = batch.block_tables[group][:, 0]
    if batch.state_reads is not None:
        read = np.where(batch.state_reads[group] >= 0, batch.state_reads[group], own)
    tables = np.column_stack([own, np.where(batch.past_lens > 0, read, -1)])
    writes = np.zeros((0, 3), np.int32) if batch.state_writes is None else batch.state_writes
    _, rows, pages = writes[writes[:, 0] == group].T
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    extra = np.full((len(batch.tokens), columns.max(initial=-1) + 1), -1, np.int32)
    extra[rows, columns] = pages
    return [tables, extra]
