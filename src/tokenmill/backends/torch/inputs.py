"""A batch as the device reads it, in one upload."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch

from tokenmill.backends.batch_slices import sequences_and_places
from tokenmill.backends.torch.target import Target
from tokenmill.contracts.batch import Batch
from tokenmill.ir.arrays import I32

Arrays = dict[str, I32]

TILE_ROWS = 64
"""The rows of one sequence that attention takes together, unless every sequence has only one."""
# So that every array starts at a multiple of 16 bytes, for which Triton specializes.
_ALIGNMENT = 4
_NO_STATE_WRITES = np.full((1, 3), -1, np.int32)


def tile_rows_of(batch: Batch) -> int:
    return 1 if np.diff(batch.row_starts).max() == 1 else TILE_ROWS


def arrays_of(batch: Batch, tile_rows: int) -> Arrays:
    """All of a batch's integers but its block tables.

    A tile is some rows of one sequence: its sequence, first row, count, place and source length.
    The `state_writes` after row r are those from `write_starts[r]` up to `write_starts[r + 1]`.
    """
    sequences, places = sequences_and_places(batch)
    rows = np.arange(len(places) + 1)
    firsts = np.flatnonzero((rows[:-1] - batch.row_starts[sequences]) % tile_rows == 0)
    own = sequences[firsts]
    counts = np.minimum(tile_rows, batch.row_starts[own + 1] - firsts)
    sources = 0 * batch.past_lens if batch.source_lens is None else batch.source_lens
    reads, writes = batch.state_reads, batch.state_writes
    if reads is None:
        reads = np.full((len(batch.block_tables), len(sources)), -1, np.int32)
    if writes is None:
        writes = _NO_STATE_WRITES[:0]
    arrays = {
        "tokens": batch.tokens,
        "positions": batch.positions,
        "token_types": 0 * places if batch.token_types is None else batch.token_types,
        "out_rows": batch.out_rows,
        "tiles": np.stack([own, firsts, counts, places[firsts], sources[own]], axis=1),
        "sequences": sequences,
        "places": places,
        "row_starts": batch.row_starts,
        "past_lens": batch.past_lens,
        "source_lens": sources,
        "state_reads": reads,
        "state_writes": writes if len(writes) else _NO_STATE_WRITES,
        "write_starts": np.searchsorted(writes[:, 1], rows).astype(np.int32),
    }
    if batch.adapters is not None:
        arrays["adapters"] = batch.adapters
    if batch.extra_pages is not None:
        arrays |= {f"extra {group}": pages for group, pages in enumerate(batch.extra_pages)}
    return arrays


def _starts(arrays: Arrays) -> list[int]:
    sizes = [array.size + -array.size % _ALIGNMENT for array in arrays.values()]
    return list(accumulate(sizes, initial=0))


def flattened(arrays: Arrays) -> I32:
    starts = _starts(arrays)
    flat = np.zeros(starts[-1], np.int32)
    for array, start in zip(arrays.values(), starts, strict=False):
        flat[start : start + array.size] = array.ravel()
    return flat


def views_of(flat: torch.Tensor, arrays: Arrays) -> dict[str, torch.Tensor]:
    return {
        name: flat[start : start + array.size].view(array.shape)
        for (name, array), start in zip(arrays.items(), _starts(arrays), strict=False)
    }


class NeedsHostError(Exception):
    """An operation has asked for what a CUDA graph cannot hold. It then runs between two graphs."""


@dataclass(frozen=True)
class Inputs:
    _batch: Batch | None
    """None in a step of a fixed shape, whose graphs are replayed for other batches."""
    arrays: dict[str, torch.Tensor]
    tile_rows: int
    features: torch.Tensor | None = None
    named: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """`Batch.inputs`."""

    @staticmethod
    def of(batch: Batch, target: Target) -> "Inputs":
        tile_rows = tile_rows_of(batch)
        arrays = arrays_of(batch, tile_rows)
        arrays |= {f"table {group}": table for group, table in enumerate(batch.block_tables)}
        views = views_of(target.upload(flattened(arrays)), arrays)
        features = None if batch.features is None else target.upload(batch.features)
        named = {name: target.upload(values) for name, values in batch.inputs.items()}
        return Inputs(batch, views, tile_rows, features, named)

    @property
    def batch(self) -> Batch:
        """The batch on the host. Reading it keeps an operation out of CUDA graphs."""
        if self._batch is None:
            raise NeedsHostError
        return self._batch

    def require_host(self) -> None:
        """An operation that waits for the device or for other ranks calls this first."""
        if self._batch is None:
            raise NeedsHostError

    def table(self, group: int) -> torch.Tensor:
        return self.arrays[f"table {group}"]

    def extra_pages(self, group: int) -> torch.Tensor | None:
        return self.arrays.get(f"extra {group}")
