"""Product with a block-diagonal matrix."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.ir.ops import ColumnReads, Op, Shape, Value
from tokenmill.ir.splitting import Columns, Heads, WeightSlicer, columns_of, whole_units
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class GroupedLinear(Op):
    """Multiplies each group of x's columns, such as a head, by a matrix of its own.

    x: [rows, groups * (inputs + passed)]; weight: [groups * outputs, inputs], the groups' matrices
    from top to bottom; the result: [rows, groups * (outputs + passed)].
    """

    title = "products by head"
    topic = "latent"

    x: Value
    weight: str
    groups: int
    passed: int = 0
    """So many columns at the end of each group are copied, and follow its product."""

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        spec, (size, rest) = weights[self.weight], divmod(self.x.width, self.groups)
        self.require(not rest, f"{self.groups} groups do not divide {self.x.width} columns")
        self.require(0 <= self.passed < size, f"cannot pass {self.passed} of {size} columns")
        inputs = size - self.passed
        fits = spec.columns == inputs and spec.members is None and spec.rows % self.groups == 0
        self.require(fits, f"{self.weight} must be {self.groups} matrices of {inputs} columns")
        return [Shape(self.x.rows, spec.rows + self.groups * self.passed)]

    def weight_names(self) -> Iterator[str | None]:
        yield self.weight

    def products(self) -> Iterator[tuple[str, int]]:
        yield self.weight, 1

    def heads(self) -> Heads:
        return Heads(self._out_size, self.groups)

    def columns_read(self, columns: Columns) -> ColumnReads | None:
        if (groups := whole_units(columns, self._out_size)) is None:
            return None
        return [(self.x, columns_of(groups, self.x.width // self.groups))]

    def for_columns(self, columns: Columns, slicer: WeightSlicer) -> Op:
        groups = np.unique(columns // self._out_size)
        rows = columns_of(groups, self._out_size - self.passed)
        return replace(self, weight=slicer.rows(self.weight, rows), groups=len(groups))

    @property
    def _out_size(self) -> int:
        return self.out.width // self.groups
