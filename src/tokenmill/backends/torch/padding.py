"""Pads batches to a few fixed shapes, and keeps their block tables on the device.

Rows that only pad are ordinary sequences whose every page is a spare one. Sequences without rows,
and tiles without rows, then fill those arrays up.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from tokenmill.backends.torch.inputs import TILE_ROWS, Arrays, arrays_of, tile_rows_of
from tokenmill.backends.torch.target import Target
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import MOST_EXTRA_PAGES, Batch
from tokenmill.ir.arrays import I32
from tokenmill.ir.ops import Program
from tokenmill.ir.ops.embed import Embed
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import pages_for

_LONGEST_SEQUENCE = 1 << 20
# Snapshots and drafts write so many further recurrent states, for each sequence and group.
_WRITES_A_SEQUENCE = 4


class StepShape(NamedTuple):
    """Batches of one shape launch the same kernels on the same addresses."""

    rows: int
    tile_rows: int
    has_adapters: bool = False
    has_extra_pages: bool = False
    feature_width: int | None = None


def feature_width(program: Program) -> int | None:
    """The width of the features that the program cannot do without."""
    embeds = (op for op in program.ops if isinstance(op, Embed))
    return next((op.width for op in embeds if op.table is None), None)


def _bucket(rows: int) -> int:
    """Powers of two up to 16, then multiples of 16, and from 128 on four sizes in each doubling."""
    bits = (rows - 1).bit_length()
    step = 1 << (bits if bits <= 4 else max(4, bits - 3))
    return -(-rows // step) * step


class Padding:
    def __init__(self, plan: ModelPlan, capacity: Capacity, target: Target) -> None:
        """The spare page of each state group is the one after those of `capacity`."""
        self._capacity = capacity
        self._has_lora = any(isinstance(op, LoRA) for op in plan.programs["main"].ops)
        self._recurrent_groups = sum(group.kind == "recurrent" for group in plan.state)
        self._feature_width = feature_width(plan.programs["main"])
        window = plan.context_window * (1 if plan.source is None else 2)
        self._longest = max(capacity.rows, min(window, _LONGEST_SEQUENCE))
        sequences = self._sequences(StepShape(capacity.rows, TILE_ROWS))
        self.tables = [
            BlockTable(
                sequences, 1 if group.kind == "recurrent" else pages_for(self._longest), target
            )
            for group in plan.state
        ]

    def shape_of(self, batch: Batch) -> StepShape | None:
        """None if the batch is beyond what the fixed shapes hold."""
        rows, tile_rows = len(batch.tokens), tile_rows_of(batch)
        has_adapters = self._has_lora and batch.adapters is not None and batch.adapters.max() >= 0
        features, writes = batch.features, batch.state_writes
        shape = StepShape(
            min(_bucket(rows), self._most_rows(tile_rows)),
            tile_rows,
            bool(has_adapters),
            batch.extra_pages is not None,
            None if features is None else features.shape[1],
        )
        fits = (
            rows <= shape.rows
            and max(len(batch.out_rows), len(batch.past_lens)) <= self.out_rows(shape)
            and (batch.past_lens + np.diff(batch.row_starts)).max() <= self._longest
            and (features is None or len(features) <= self._capacity.rows)
            and (writes is None or len(writes) <= self._state_writes(shape))
        )
        return shape if fits else None

    def usual_shapes(self) -> Iterator[StepShape]:
        """The largest comes first, so that the others can reuse its working memory."""
        adapters = (True, False) if self._has_lora else (False,)
        for tile_rows, has_adapters in product((TILE_ROWS, 1), adapters):
            most, fewest = self._most_rows(tile_rows), min(2, tile_rows)
            sizes = {min(_bucket(rows), most) for rows in range(fewest, most + 1)}
            for rows in sorted(sizes, reverse=True):
                yield StepShape(rows, tile_rows, has_adapters, False, self._feature_width)
            if sizes and self.tables:  # Only one kernel differs for a tree of drafts.
                yield StepShape(min(sizes), tile_rows, has_adapters, True, self._feature_width)

    def out_rows(self, shape: StepShape) -> int:
        return min(shape.rows, self._capacity.out_rows)

    def pad(self, batch: Batch, shape: StepShape) -> Arrays:
        """The batch's arrays in the shape's sizes. It also brings the block tables up to date.

        "token_sources" has each chained row's output row in the step before, and -1 for others.
        """
        rows, given, sequences = shape.rows, len(batch.past_lens), self._sequences(shape)
        missing = rows - len(batch.tokens)
        row_starts = _longer(batch.row_starts, sequences + 1, rows)
        if shape.tile_rows == 1:
            row_starts, spare_shape = np.arange(rows + 1, dtype=np.int32), (missing, 1)
        else:
            spare_shape = (1, pages_for(missing))
        groups = zip(self.tables, batch.block_tables, self._capacity.pages, strict=False)
        for table, pages, spare in groups:
            table.update(0, pages)
            table.update(given, np.full(spare_shape, spare, np.int32))

        def by_row(values: I32 | None, filler: int) -> I32 | None:
            return None if values is None else _longer(values, rows, filler)

        reads, extra = batch.state_reads, batch.extra_pages
        if extra is not None:
            room = ((0, 0), (0, missing), (0, MOST_EXTRA_PAGES - extra.shape[2]))
            extra = np.pad(extra[: len(self.tables)], room, constant_values=-1)
        padded = replace(
            batch,
            tokens=_longer(batch.tokens, rows),
            positions=_longer(batch.positions, rows),
            row_starts=row_starts,
            past_lens=_longer(batch.past_lens, sequences),
            block_tables=batch.block_tables[: len(self.tables)],
            out_rows=_longer(batch.out_rows, self.out_rows(shape)),
            token_types=by_row(batch.token_types, 0),
            adapters=by_row(batch.adapters, -1) if shape.has_adapters else None,
            source_lens=None
            if batch.source_lens is None
            else _longer(batch.source_lens, sequences),
            state_reads=None if reads is None else _longer(reads.T, sequences, -1).T,
            extra_pages=extra,
        )
        arrays = arrays_of(padded, shape.tile_rows)
        tiles = rows if shape.tile_rows == 1 else min(rows, sequences + rows // shape.tile_rows)
        arrays["tiles"] = _longer(arrays["tiles"], tiles)
        arrays["state_writes"] = _longer(arrays["state_writes"], self._state_writes(shape), -1)
        arrays["token_sources"] = np.full(rows, -1, np.int32)
        if batch.token_sources is not None:
            chained, sources = batch.token_sources.T
            arrays["token_sources"][chained] = sources
        return arrays

    def _most_rows(self, tile_rows: int) -> int:
        rows, out_rows = self._capacity.rows, self._capacity.out_rows
        return min(rows, out_rows) if tile_rows == 1 else rows

    def _sequences(self, shape: StepShape) -> int:
        return shape.rows if shape.tile_rows == 1 else self.out_rows(shape) + 1

    def _state_writes(self, shape: StepShape) -> int:
        return max(1, _WRITES_A_SEQUENCE * self._recurrent_groups * self._sequences(shape))


class BlockTable:
    """One state group's pages by [sequence, page]. Only entries that change are uploaded."""

    def __init__(self, sequences: int, width: int, target: Target) -> None:
        self._target = target
        # Triton specializes a kernel on whether a stride is a multiple of 16.
        self._on_host = np.zeros((sequences, width + -width % 16), np.int32)
        self.on_device = torch.zeros(self._on_host.shape, dtype=torch.int32, device=target.device)

    def update(self, first_row: int, pages: I32) -> None:
        """Entries outside these rows and columns keep their old values, which nothing reads."""
        width = self._on_host.shape[1]
        pages = pages[:, :width]
        known = self._on_host[first_row : first_row + len(pages), : pages.shape[1]]
        changed = np.flatnonzero(pages != known)
        if not len(changed):
            return
        rows, columns = np.divmod(changed, pages.shape[1])
        values = pages[rows, columns]
        places = (first_row + rows) * width + columns
        changes = self._target.upload(np.array([places, values], np.int32))
        self.on_device.view(-1).index_put_((changes[0],), changes[1])
        known[rows, columns] = values


def _longer(values: I32, length: int, filler: int = 0) -> I32:
    """Like `np.pad` along the first axis, which takes ten times as long."""
    longer = np.full((length, *values.shape[1:]), filler, np.int32)
    longer[: len(values)] = values
    return longer
