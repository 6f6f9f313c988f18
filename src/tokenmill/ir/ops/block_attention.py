"""Attention over one key for each block of tokens (DeepSeek-AI, 2026, V4)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tokenmill.ir.ops import ColumnReads, Op, Shape, Value
from tokenmill.ir.splitting import Columns, Heads, WeightSlicer, columns_of, whole_units
from tokenmill.ir.state import BlockKeys, StateGroup
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class BlockAttention(Op):
    """Causal softmax attention in which all heads share one key, which is also the value.

    queries: [tokens, heads * size]; keys: [tokens, size]. Only the last token of each block of
    `stride` has a key. One softmax may span several of these operations, each with its own cache:
    the first has `sink_logits`, and each later one takes the result before it as `earlier`.
    """

    title = "compressed attention"
    topic = "sparse"
    integer_inputs = ("places",)

    queries: Value
    keys: Value
    scale: float
    stride: int = 1
    window: int | None = None
    """The most places that a query sees behind it, its own included."""
    places: Value | None = None
    """For each token, the only places that it sees, as an `Indexer` lists them."""
    sink_logits: str | None = None
    """A vector with a score for each head, which joins the softmax but has no value."""
    earlier: Value | None = None
    is_continued: bool = False
    """Whether each head of the result ends in one more column: the log-sum-exp of its scores."""

    @property
    def head_count(self) -> int:
        return self.queries.width // self.keys.width

    @property
    def out_size(self) -> int:
        return self.keys.width + self.is_continued

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        size, heads = self.keys.width, self.head_count
        self.require(self.queries.rows == "tokens", "it needs every token")
        self.require(self.queries.width % size == 0, f"the queries are not heads of {size}")
        self.require(self.stride >= 1, "the stride must be positive")
        has_one_start = (self.sink_logits is None) != (self.earlier is None)
        self.require(has_one_start, "give sink logits or an earlier result")
        self.require_vector(weights, self.sink_logits, heads)
        fits = self.earlier is None or self.earlier.width == heads * (size + 1)
        self.require(fits, "the earlier result must be continued, and have the same heads")
        return [Shape("tokens", heads * self.out_size)]

    def weight_names(self) -> Iterator[str | None]:
        yield self.sink_logits

    def state(self) -> StateGroup:
        layer = BlockKeys(self.keys.width, self.stride)
        return StateGroup("window" if self.window else "full", (layer,), self.window)

    def heads(self) -> Heads:
        return Heads(self.out_size, 1)

    def columns_read(self, columns: Columns) -> ColumnReads | None:
        if (heads := whole_units(columns, self.out_size)) is None:
            return None
        reads = [(self.queries, columns_of(heads, self.keys.width))]
        if self.earlier is not None:
            reads.append((self.earlier, columns_of(heads, self.keys.width + 1)))
        return reads

    def for_columns(self, columns: Columns, slicer: WeightSlicer) -> Op:
        heads = np.unique(columns // self.out_size)
        return replace(self, sink_logits=self.sink_logits and slicer.rows(self.sink_logits, heads))
