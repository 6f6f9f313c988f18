"""Where a batch has a sequence's recurrent state read from, and written to."""

from typing import NamedTuple

from tokenmill.contracts.batch import Batch


class RecurrentPages(NamedTuple):
    first: int | None
    """The page with the state before the sequence's first row. None for a new sequence's zeros."""
    after_row: dict[int, list[int]]
    """By row of the batch, the pages that get the state after that row."""


def recurrent_pages(batch: Batch, group: int, sequence: int) -> RecurrentPages:
    start, stop = batch.row_starts[sequence : sequence + 2].tolist()
    own = first = int(batch.block_tables[group][sequence, 0])
    if batch.state_reads is not None and batch.state_reads[group, sequence] >= 0:
        first = int(batch.state_reads[group, sequence])
    after_row = {stop - 1: [own]}
    for its_group, row, page in [] if batch.state_writes is None else batch.state_writes.tolist():
        if its_group == group and start <= row < stop:
            after_row.setdefault(row, []).append(page)
    return RecurrentPages(first if batch.past_lens[sequence] else None, after_row)
