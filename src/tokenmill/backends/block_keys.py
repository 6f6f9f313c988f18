"""Where a batch writes and reads the keys of a `BlockKeys` layer."""

from typing import NamedTuple

import numpy as np

from tokenmill.backends.batch_slices import sequences_and_places
from tokenmill.contracts.batch import Batch
from tokenmill.ir.arrays import I32
from tokenmill.ir.state import PAGE_TOKENS


class KeyWrites(NamedTuple):
    """Each row of the batch that ends a block, once for each page that gets its key."""

    rows: I32
    pages: I32
    slots: I32


def key_writes(batch: Batch, group: int, stride: int) -> KeyWrites:
    sequences, places = sequences_and_places(batch)
    pages = batch.block_tables[group][sequences, places // PAGE_TOKENS][:, None]
    if batch.extra_pages is not None:
        pages = np.hstack([pages, batch.extra_pages[group]])
    ends_block = (places + 1) % stride == 0
    rows, columns = np.nonzero((pages >= 0) & ends_block[:, None])
    slots = places[rows] % PAGE_TOKENS // stride
    return KeyWrites(rows.astype(np.int32), pages[rows, columns], slots)


def block_ends(first: int, stop: int, stride: int) -> I32:
    """The places from `first` up to `stop` that end a block."""
    return np.arange(max(first, 0) // stride, stop // stride, dtype=np.int32) * stride + stride - 1


def pages_and_slots(table: I32, places: I32, stride: int) -> tuple[I32, I32]:
    """Where the keys of these places lie, by a sequence's block table."""
    return table[places // PAGE_TOKENS], places % PAGE_TOKENS // stride
