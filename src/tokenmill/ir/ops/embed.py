"""Embedding lookup."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from tokenmill.ir.ops import Op, Shape
from tokenmill.ir.weights import WeightSpecs

EmbedIndex = Literal["tokens", "positions", "token_types"]


@dataclass(frozen=True)
class Embed(Op):
    """For each token, the row of `table` that the batch's array `index` names, plus `offset`.

    The negative token -1 - n takes row n of the batch's features instead. Without a table, every
    token must be negative.
    """

    table: str | None
    width: int
    index: EmbedIndex = "tokens"
    offset: int = 0
    stand_in: int | None = None
    """The token whose row the negative ones take, in place of features."""

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        fits = self.table is None or weights[self.table].columns == self.width
        self.require(fits, f"{self.table} must have {self.width} columns")
        if self.stand_in is not None:
            rows = 0 if self.table is None else weights[self.table].rows - self.offset
            self.require(0 <= self.stand_in < rows, f"the table has no row {self.stand_in}")
        return [Shape("tokens", self.width)]

    def options(self) -> Mapping[str, bool]:
        return {"stand_in": self.stand_in is not None}

    def weight_names(self) -> Iterator[str | None]:
        yield self.table
