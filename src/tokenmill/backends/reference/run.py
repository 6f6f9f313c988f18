"""What a formula of the reference back end can read: values, weights, state and the batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.recurrent_pages import recurrent_pages
from tokenmill.contracts.batch import Batch
from tokenmill.ir.arrays import F32
from tokenmill.ir.ops import Op, Value
from tokenmill.ir.plan import ModelPlan

Array = NDArray[Any]


@dataclass
class Run:
    """One program on one batch."""

    plan: ModelPlan
    weights: Mapping[str, F32]
    """Dequantized. A stack is [member, row, column]."""
    state: Sequence[Sequence[F32]]
    """For each state group and layer, an array whose first axis is the page."""
    batch: Batch
    results: dict[int, Array] = field(default_factory=dict)

    def read(self, value: Value) -> Array:
        return self.results[value.source][:, value.start : value.start + value.width]

    def sequences(self) -> Iterator[tuple[int, range]]:
        """Each sequence's number and rows."""
        return enumerate(range(*ends) for ends in pairwise(self.batch.row_starts.tolist()))

    def scan(self, op: Op, step: Callable[[F32, int], Array]) -> Array:
        """Runs a recurrent operation. `step` updates a state by one row, and gives its result."""
        assert op.slot is not None
        pages, results = self.state[op.slot.group][op.slot.layer], []
        for sequence, rows in self.sequences():
            own = recurrent_pages(self.batch, op.slot.group, sequence)
            state = np.zeros_like(pages[0]) if own.first is None else pages[own.first].copy()
            for row in rows:
                results.append(step(state, row))
                pages[own.after_row.get(row, [])] = state
        return np.array(results)


def softmax(scores: Array) -> Array:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))
