"""Small steps in fixed shapes, which CUDA replays as graphs, and running the next one ahead.

Each row becomes a sequence of its own. That gives the same result, since all keys and values are
stored before any row attends.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from tokenmill.backends.batch_slices import sequences_and_places
from tokenmill.backends.torch.inputs import Inputs, arrays_of, flattened, views_of
from tokenmill.backends.torch.run import Model
from tokenmill.backends.torch.target import capture_lock
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import MOST_EXTRA_PAGES, Batch
from tokenmill.ir.arrays import I32, indices
from tokenmill.ir.state import PAGE_TOKENS

logger = logging.getLogger(__name__)

MOST_ROWS = 128
_FEWEST_PAGES = 32
_MOST_GRAPHS = 64

Run = Callable[[Inputs], list[torch.Tensor]]


def spare_pages(out_rows: int) -> int:
    """A page for each row that runs ahead onto a new one, and one for the rows that only pad."""
    return min(MOST_ROWS, out_rows) + 1


def most_rows(capacity: Capacity) -> int:
    return _bucket(min(MOST_ROWS, capacity.out_rows))


def is_replayable(batch: Batch) -> bool:
    is_plain = batch.features is None and batch.adapters is None
    return is_plain and len(batch.out_rows) == len(batch.tokens) <= MOST_ROWS


def by_row(batch: Batch) -> Batch:
    sequences, places = sequences_and_places(batch)
    return replace(
        batch,
        row_starts=np.arange(len(places) + 1, dtype=np.int32),
        past_lens=places,
        block_tables=tuple(table[sequences] for table in batch.block_tables),
        source_lens=None if batch.source_lens is None else batch.source_lens[sequences],
    )


def _bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()


@dataclass
class _Shape:
    flat: torch.Tensor
    inputs: Inputs
    graph: "torch.cuda.CUDAGraph | None" = None
    is_tried: bool = False


class Replayer:
    def __init__(self, model: Model, run: Run, capacity: Capacity) -> None:
        self._model = model
        self._run = run
        self._first_spares = capacity.pages
        self._most_rows = most_rows(capacity)
        self._shapes: dict[tuple[int, int, bool], _Shape] = {}
        self._outputs: list[torch.Tensor] = []
        # Graphs share their working memory only if they are captured on one stream.
        self._stream = torch.cuda.Stream() if model.target.is_cuda else None
        self._pool = torch.cuda.graph_pool_handle() if model.target.is_cuda else None
        self._ahead: tuple[Batch, torch.Tensor] | None = None

    def run(self, batch: Batch, tokens: torch.Tensor | None = None) -> list[torch.Tensor]:
        """`batch` is `by_row`. The results are valid until the next run."""
        rows, target = len(batch.tokens), self._model.target
        width = max([_FEWEST_PAGES, *(table.shape[1] for table in batch.block_tables)])
        key = _bucket(rows), _bucket(width), batch.extra_pages is not None
        padded = self._padded(batch, _bucket(rows), _bucket(width))
        arrays = arrays_of(padded, 1)
        arrays |= {f"table {group}": table for group, table in enumerate(padded.block_tables)}
        if key not in self._shapes:
            if len(self._shapes) >= _MOST_GRAPHS:
                del self._shapes[next(iter(self._shapes))]
            flat = target.upload(flattened(arrays))
            self._shapes[key] = _Shape(flat, Inputs(padded, views_of(flat, arrays), 1))
        shape = self._shapes[key]
        shape.flat.copy_(target.staged(flattened(arrays)), non_blocking=True)
        if tokens is not None:
            shape.inputs.arrays["tokens"][:rows] = tokens.clamp(min=0)
        self._replay(shape)
        return [output[:rows] for output in self._outputs]

    def run_ahead(self, batch: Batch, tokens: torch.Tensor) -> None:
        """Start the step in which each sequence takes its token, while the engine plans it.

        A row that needs a new page gets a spare one. Other rows write just past their sequence's
        end, as a rejected draft does.
        """
        places, rows = batch.past_lens + 1, np.arange(len(batch.tokens))
        opens = places % PAGE_TOKENS == 0
        tables = tuple(np.pad(table, ((0, 0), (0, 1))) for table in batch.block_tables)
        for table, spare in zip(tables, self._first_spares, strict=False):
            table[opens, places[opens] // PAGE_TOKENS] = spare + 1 + rows[opens]
        following = replace(
            batch, positions=batch.positions + 1, past_lens=places, block_tables=tables
        )
        self._ahead = following, self.run(following, tokens)[0]

    def note_tokens(self, tokens: I32) -> None:
        """Records the tokens with which it has run ahead, once the host knows them."""
        if self._ahead is not None:
            self._ahead = replace(self._ahead[0], tokens=tokens), self._ahead[1]

    def forget(self) -> None:
        self._ahead = None

    def take_ahead(self, batch: Batch) -> torch.Tensor | None:
        """The logits of a batch of which every row was run ahead. It is `by_row`."""
        ahead, self._ahead = self._ahead, None
        is_plain = not len(batch.copies) and batch.extra_pages is None
        if ahead is None or not is_plain or not batch.past_lens.all():
            return None
        known = {key: row for row, key in enumerate(_keys(ahead[0]))}
        rows = indices([known.get(key, -1) for key in _keys(batch)])
        if (rows < 0).any():
            return None
        upload = self._model.target.upload
        opens = np.flatnonzero(batch.past_lens % PAGE_TOKENS == 0)
        groups = zip(self._model.state, batch.block_tables, self._first_spares, strict=False)
        for state, table, spare in groups if len(opens) else ():
            real = table[opens, batch.past_lens[opens] // PAGE_TOKENS]
            state.pages[upload(real)] = state.pages[upload(spare + 1 + rows[opens])]
        return ahead[1][upload(rows)]

    def _padded(self, batch: Batch, rows: int, width: int) -> Batch:
        extra = rows - len(batch.tokens)

        def longer(values: I32) -> I32:
            return np.pad(values, (0, extra))

        tables = [
            np.pad(table, ((0, extra), (0, width - table.shape[1])), constant_values=spare)
            for table, spare in zip(batch.block_tables, self._first_spares, strict=False)
        ]
        extra_pages = batch.extra_pages
        if extra_pages is not None:
            columns = MOST_EXTRA_PAGES - extra_pages.shape[2]
            extra_pages = np.pad(
                extra_pages, ((0, 0), (0, extra), (0, columns)), constant_values=-1
            )
        return Batch(
            tokens=longer(batch.tokens),
            positions=longer(batch.positions),
            row_starts=np.arange(rows + 1, dtype=np.int32),
            past_lens=longer(batch.past_lens),
            block_tables=tuple(tables),
            out_rows=np.arange(rows, dtype=np.int32),
            source_lens=None if batch.source_lens is None else longer(batch.source_lens),
            extra_pages=extra_pages,
        )

    def _replay(self, shape: _Shape) -> None:
        if shape.graph is not None:
            shape.graph.replay()
            return
        self._compute(shape.inputs)  # This also compiles the kernels, which a capture cannot.
        if self._model.target.is_cuda and not shape.is_tried:
            shape.graph, shape.is_tried = self._capture(shape.inputs), True

    def _compute(self, inputs: Inputs) -> None:
        """Runs into buffers that all shapes share, so that no graph keeps logits of its own."""
        results = self._run(inputs)
        if not self._outputs:
            self._outputs = [one.new_empty((self._most_rows, one.shape[1])) for one in results]
        for output, result in zip(self._outputs, results, strict=True):
            output[: len(result)] = result

    def _capture(self, inputs: Inputs) -> "torch.cuda.CUDAGraph | None":
        graph = torch.cuda.CUDAGraph()
        # Other models' threads may launch work meanwhile.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        try:
            with capture_lock, capturing:
                self._compute(inputs)
        except RuntimeError as error:
            self._pool = torch.cuda.graph_pool_handle()  # One without a graph cannot be used again.
            logger.warning("Steps of one size will run slower, without a CUDA graph: %s", error)
            return None
        return graph


def _keys(batch: Batch) -> list[tuple[int, ...]]:
    """A row's token, its position, and the pages of the token before, which stand for its past."""
    rows, earlier = np.arange(len(batch.tokens)), (batch.past_lens - 1) // PAGE_TOKENS
    pages = [table[rows, earlier] for table in batch.block_tables]
    columns = np.stack([batch.tokens, batch.positions, batch.past_lens, *pages], axis=1)
    return list(map(tuple, columns.tolist()))
