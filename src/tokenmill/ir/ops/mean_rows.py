"""Mean pooling."""

from dataclasses import dataclass

import numpy as np

from tokenmill.ir.arrays import I32
from tokenmill.ir.ops import Op, Shape, Value
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class MeanRows(Op):
    """The mean of the rows from each output row up to the next one, or to its sequence's end."""

    title = "mean pooling"

    x: Value

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        self.require(self.x.rows == "tokens", "it needs every token")
        return [Shape("outputs", self.x.width)]


def mean_spans(out_rows: I32, row_starts: I32) -> list[slice]:
    """The rows of each mean, for a batch's ascending output rows."""
    ends = row_starts[np.searchsorted(row_starts, out_rows, side="right")]
    ends[:-1] = np.minimum(ends[:-1], out_rows[1:])
    return list(map(slice, out_rows.tolist(), ends.tolist()))
