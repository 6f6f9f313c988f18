"""One step's input to a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tokenmill.ir.arrays import F32, I32, indices

MOST_EXTRA_PAGES = 32
NO_COPIES = np.zeros((0, 3), np.int32)


@dataclass(frozen=True)
class Batch:
    """The new tokens of several sequences, end to end. It holds only arrays, and has no phase."""

    tokens: I32
    """The token -1 - n stands for row n of `features`."""
    positions: I32
    row_starts: I32
    """Each sequence's first row, then the number of rows."""
    past_lens: I32
    """The tokens of each sequence that the cache already holds."""
    block_tables: tuple[I32, ...]
    """For each state group, [sequence, page]. Page 0 stands where a sequence has none."""
    out_rows: I32
    """Only these rows reach the output head."""
    copies: I32 = field(default_factory=NO_COPIES.view)
    """[copy, (state group, from page, to page)], done in order before the run."""
    features: F32 | None = None
    token_types: I32 | None = None
    adapters: I32 | None = None
    """For each token, its adapter or -1."""
    source_lens: I32 | None = None
    """How much of each sequence's past is an encoder's output."""
    extra_pages: I32 | None = None
    """[state group, row, 1 to MOST_EXTRA_PAGES]: more pages to store the row in, or -1.

    Each branch of a tree of drafts is a sequence, whose past ends in rows of earlier sequences of
    the batch. It reads those from the pages that it shares with them, or from these copies,
    in which a row's key and value have the same slot as in its own page.
    """
    state_reads: I32 | None = None
    """[state group, sequence]: the page with the recurrent state before the sequence's first row.

    With -1, or None, it is the page of the block table. That page always gets the state after
    the sequence's last row. Any other page that is read changes only by `state_writes`.
    """
    state_writes: I32 | None = None
    """[write, (state group, row, page)], sorted by row: more pages for recurrent state.

    Each gets the state of its row's sequence as it is after that row, so that a later batch can
    go back to it. No page is written twice, or read by one sequence and written by another.
    """
    inputs: Mapping[str, F32 | I32] = field(default_factory=dict)
    """The program's named inputs, each of [tokens, width]."""
    token_sources: I32 | None = None
    """[chained row, (row, output row of the step before)], for an executor that chains steps.

    The row's token is the one sampled at that output row, or 0 where the sampling failed.
    """

    @classmethod
    def of_rows(cls, rows: I32 | F32) -> "Batch":
        """A batch of tokens, or of features, for a program that treats each row alone."""
        numbers = np.arange(len(rows), dtype=np.int32)
        features = None if rows.ndim == 1 else rows.astype(np.float32, copy=False)
        tokens = rows.astype(np.int32) if features is None else -1 - numbers
        row_starts, past_lens = indices([0, len(rows)]), indices([0])
        return cls(tokens, numbers, row_starts, past_lens, (), numbers, features=features)
