"""A batch's block tables as one array, of which a step rewrites only the rows that changed."""

import numpy as np

from tokenmill.ir.arrays import I32
from tokenmill.scheduler.sequence import BlockTable

# The width grows by a sixteenth at most, so that a long sequence seldom needs a new array.
_WIDTH_BITS = 5


class BatchTable:
    """For one state group. 256 sequences of 131,072 tokens take 8 MB."""

    def __init__(self) -> None:
        # A copy from the tables needs C's `int`, and on Windows np.int32 is its `long`.
        self._array = np.zeros((0, 0), np.intc)
        self._versions: list[int] = []
        self._lengths: list[int] = []

    def fill(self, tables: list[BlockTable]) -> I32:
        """[sequence, page], padded with page 0. It is valid until the next call."""
        versions = [table.version for table in tables]
        if versions != self._versions[: len(versions)]:
            self._make_room(len(tables), max([len(table.pages) for table in tables]))
            for row, (new, old) in enumerate(zip(versions, self._versions, strict=False)):
                if new != old:
                    self._write(row, tables[row])
        return self._array[: len(tables)]

    def _make_room(self, rows: int, pages: int) -> None:
        step = 1 << max(0, pages.bit_length() - _WIDTH_BITS)
        width = -(-pages // step) * step
        if rows > len(self._array) or width != self._array.shape[1]:
            rows = 1 << (rows - 1).bit_length()
            self._array = np.zeros((rows, width), np.intc)
            self._versions, self._lengths = [-1] * rows, [0] * rows

    def _write(self, row: int, table: BlockTable) -> None:
        length = len(table.pages)
        self._array[row].data[:length] = table.pages
        if length < self._lengths[row]:
            self._array[row, length : self._lengths[row]] = 0
        self._versions[row], self._lengths[row] = table.version, length
