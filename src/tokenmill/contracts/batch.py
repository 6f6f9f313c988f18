"""One step's input to a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

I32 = NDArray[np.int32]
F32 = NDArray[np.float32]

PAGE_TOKENS = 16
MOST_EXTRA_PAGES = 32
NO_COPIES = np.zeros((0, 3), np.int32)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def indices(values: Sequence[int]) -> I32:
    return np.array(values, np.int32)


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
    page_tables: tuple[I32, ...]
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


def loose_rows(rows: I32 | F32) -> Batch:
    """Tokens or features for a program that treats each row alone."""
    numbers = np.arange(len(rows), dtype=np.int32)
    features = None if rows.ndim == 1 else rows.astype(np.float32, copy=False)
    tokens = rows.astype(np.int32) if features is None else -1 - numbers
    return Batch(
        tokens, numbers, indices([0, len(rows)]), indices([0]), (), numbers, features=features
    )
