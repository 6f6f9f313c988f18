"""One step's input to a model."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

I32 = NDArray[np.int32]
F32 = NDArray[np.float32]

PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Batch:
    """The new tokens of several sequences, end to end. It holds only arrays, and has no phase."""

    tokens: I32
    positions: I32
    row_starts: I32
    """Each sequence's first row, then the number of rows."""
    past_lens: I32
    """The tokens of each sequence that the cache already holds."""
    page_tables: tuple[I32, ...]
    """For each state group, [sequence, page]. Short rows are filled up with page 0."""
    out_rows: I32
    """Only these rows reach the output head."""
    copies: I32
    """[copy, (state group, from page, to page)], done in order before the run."""
