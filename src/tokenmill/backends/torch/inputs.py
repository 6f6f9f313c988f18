"""A batch as the device reads it, in one upload."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from tokenmill.backends.batch_slices import sequences_and_places
from tokenmill.backends.torch.target import Target
from tokenmill.contracts.batch import Batch
from tokenmill.ir.arrays import I32
from tokenmill.ir.state import PAGE_TOKENS

Arrays = dict[str, I32]

# So that every array starts at a multiple of 16 bytes, for which Triton specializes.
_ALIGNMENT = 4


def arrays_of(batch: Batch, tile_rows: int) -> Arrays:
    """A tile is some rows of one sequence: its sequence, first row, count, place and source."""
    sequences, places = sequences_and_places(batch)
    within = np.arange(len(places)) - batch.row_starts[sequences]
    firsts = np.flatnonzero(within % tile_rows == 0)
    own = sequences[firsts]
    counts = np.minimum(tile_rows, batch.row_starts[own + 1] - firsts)
    sources = 0 * own if batch.source_lens is None else batch.source_lens[own]
    arrays = {
        "tokens": batch.tokens,
        "positions": batch.positions,
        "token_types": 0 * places if batch.token_types is None else batch.token_types,
        "out_rows": batch.out_rows,
        "tiles": np.stack([own, firsts, counts, places[firsts], sources], axis=1),
        "sequences": sequences,
        "places": places,
    }
    arrays |= {f"table {group}": table for group, table in enumerate(batch.block_tables)}
    if batch.extra_pages is not None:
        arrays |= {f"extra {group}": pages for group, pages in enumerate(batch.extra_pages)}
    return arrays


def flattened(arrays: Arrays) -> I32:
    pieces = [np.pad(array.ravel(), (0, -array.size % _ALIGNMENT)) for array in arrays.values()]
    return np.concatenate(pieces, dtype=np.int32)


def views_of(flat: torch.Tensor, arrays: Arrays) -> dict[str, torch.Tensor]:
    starts = accumulate((a.size + -a.size % _ALIGNMENT for a in arrays.values()), initial=0)
    return {
        name: flat[start : start + array.size].view(array.shape)
        for (name, array), start in zip(arrays.items(), starts, strict=False)
    }


@dataclass(frozen=True)
class Inputs:
    batch: Batch
    """The batch on the host. An operation that reads it cannot be part of a CUDA graph."""
    arrays: dict[str, torch.Tensor]
    tile_rows: int
    features: torch.Tensor | None = None

    @staticmethod
    def of(batch: Batch, target: Target) -> "Inputs":
        tile_rows = 1 if np.diff(batch.row_starts).max() == 1 else PAGE_TOKENS
        arrays = arrays_of(batch, tile_rows)
        features = None if batch.features is None else target.upload(batch.features)
        return Inputs(
            batch, views_of(target.upload(flattened(arrays)), arrays), tile_rows, features
        )

    def table(self, group: int) -> torch.Tensor:
        return self.arrays[f"table {group}"]

    def extra_pages(self, group: int) -> torch.Tensor | None:
        return self.arrays.get(f"extra {group}")
