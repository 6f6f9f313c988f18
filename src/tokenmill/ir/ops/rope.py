"""Rotary position embeddings (Su et al., 2021)."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.ir.ops import ColumnReads, Op, Shape, Value
from tokenmill.ir.splitting import Columns, whole_units
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Rope(Op):
    """Rotates pairs of values in each head of x by the angles of a `Rotation`.

    Only `rotation.width` values of a head turn, from `offset` on. Their two halves are paired, as
    in GPT-NeoX, or with `pairs_neighbours` each even value and the next, as in GPT-J.
    """

    x: Value
    rotation: Value
    head_size: int
    pairs_neighbours: bool = False
    offset: int = 0

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        size, turned = self.head_size, self.rotation.width
        self.require(self.x.width % size == 0, f"heads of {size} do not divide {self.x.width}")
        fits = 0 <= self.offset <= size - turned
        self.require(fits, f"cannot rotate {turned} values of a head of {size}")
        return [self.x.shape]

    def options(self) -> Mapping[str, bool]:
        return {"offset": self.offset > 0}

    def columns_read(self, columns: Columns) -> ColumnReads | None:
        return None if whole_units(columns, self.head_size) is None else [(self.x, columns)]
