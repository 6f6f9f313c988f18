"""The choice of keys for sparse attention: the lightning indexer (DeepSeek-AI, 2025, V3.2)."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.ir.ops import Op, Shape, Value
from tokenmill.ir.state import BlockKeys, StateGroup
from tokenmill.ir.weights import WeightSpecs


@dataclass(frozen=True)
class Indexer(Op):
    """Stores the keys, and lists for each token the `top_k` places whose keys score highest.

    queries: [tokens, heads * size]; keys: [tokens, size]; head_weights: [tokens, heads], or ones.
    A score is the sum over the heads of weight * relu(query . key). A token chooses among the
    places up to its own, and ties go to the lower place. The result holds places in rising order,
    padded with -1.
    """

    title = "sparse attention"
    topic = "sparse"

    queries: Value
    keys: Value
    head_weights: Value | None
    top_k: int
    stride: int = 1
    """Only the last token of each block of so many has a key, so only its place can be chosen."""
    lists_blocks: bool = False
    """Whether the result has all places of the chosen blocks, then those of the unfinished one."""

    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        self.require(self.queries.rows == "tokens", "it needs every token")
        self.require(self.top_k >= 1 and self.stride >= 1, "top_k and stride must be positive")
        heads, rest = divmod(self.queries.width, self.keys.width)
        self.require(not rest, f"the queries are not heads of {self.keys.width}")
        fits = self.head_weights is None or self.head_weights.width == heads
        self.require(fits, f"{heads} heads need as many weights")
        width = (self.top_k + 1) * self.stride - 1 if self.lists_blocks else self.top_k
        return [Shape("tokens", width, "i32")]

    def state(self) -> StateGroup:
        return StateGroup("full", (BlockKeys(self.keys.width, self.stride),))

    def options(self) -> Mapping[str, bool]:
        return {"lists_blocks": self.lists_blocks}
