"""Embeddings of the latest few tokens, found by hashing (Engram; Cheng et al., 2026)."""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenmill.ir.ops import Op, Shape
from tokenmill.ir.state import StateGroup, recurrent
from tokenmill.ir.weights import WeightSpecs

LARGEST_VOCABULARY = 2**24
"""The state keeps tokens as float32."""


@dataclass(frozen=True)
class NGramEmbed(Op):
    """For each token and head, a row of a table. The result is [tokens, heads * table's columns].

    The hash of an n-gram is the XOR of its tokens, the latest first, each times its multiplier. A
    head takes the row `start + hash % size`. Equally many heads have each n from 2 on, in that
    order. `separator` stands for the tokens before a sequence's start, and before a separator.
    """

    title = "hashed n-gram embeddings"
    topic = "streams"

    tables: tuple[str, ...]
    """Matrices whose rows are numbered from one to the next, as checkpoints shard the table."""
    multipliers: tuple[int, ...]
    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    separator: int

    @property
    def heads_per_order(self) -> int:
        return len(self.sizes) // (len(self.multipliers) - 1)

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        orders, heads = len(self.multipliers) - 1, len(self.sizes)
        fits = orders >= 1 and heads == len(self.starts) and heads >= orders and heads % orders == 0
        self.require(fits, "each n from 2 on needs equally many heads")
        widths = {weights[table].columns or 0 for table in self.tables}
        self.require(len(widths) == 1 and 0 not in widths, "the tables must have equal columns")
        rows = sum(weights[table].rows for table in self.tables)
        ranges = zip(self.starts, self.sizes, strict=True)
        fits = all(0 <= start < start + size <= rows for start, size in ranges)
        self.require(fits, f"each head's rows must lie within the {rows} of the table")
        return [Shape("tokens", heads * widths.pop())]

    def weight_names(self) -> Iterator[str | None]:
        yield from self.tables

    def state(self) -> StateGroup:
        """The earlier tokens, the latest first, each less the separator."""
        return recurrent(len(self.multipliers) - 1)
