"""Low-rank adapters (Hu et al., 2021), of which each row of a batch may take another."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tokenmill.ir.ops import ColumnReads, Op, Shape, Value
from tokenmill.ir.splitting import Columns, WeightSlicer
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class LoRA(Op):
    """base + up @ (down @ x), with the matrices of the row's adapter in `Batch.adapters`.

    down: [rank, inputs]; up: [outputs, rank], with the adapter's scale folded in. A row without an
    adapter gets `base` alone.
    """

    title = "LoRA adapters"

    x: Value
    base: Value
    adapters: tuple[tuple[str, str] | None, ...]
    """Each adapter's down and up matrix, or None if it leaves this layer as it is."""

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        for down, up in filter(None, self.adapters):
            fits = weights[down].columns == self.x.width and weights[up].rows == self.base.width
            fault = f"{down} and {up} must lead from {self.x.width} to {self.base.width} columns"
            self.require(fits and weights[up].columns == weights[down].rows, fault)
        return [self.base.shape]

    def weight_names(self) -> Iterator[str | None]:
        for pair in filter(None, self.adapters):
            yield from pair

    def columns_read(self, columns: Columns) -> ColumnReads:
        return [(self.base, columns)]

    def for_columns(self, columns: Columns, slicer: WeightSlicer) -> Op:
        adapters = (pair and (pair[0], slicer.rows(pair[1], columns)) for pair in self.adapters)
        return replace(self, adapters=tuple(adapters))

    def for_inputs(self, x: Value, span: range, slicer: WeightSlicer) -> "LoRA":
        """This rank's term, where `x` is only these inputs and `base` is a term too."""
        adapters = (pair and (slicer.columns(pair[0], span), pair[1]) for pair in self.adapters)
        return replace(self, x=x, adapters=tuple(adapters))
