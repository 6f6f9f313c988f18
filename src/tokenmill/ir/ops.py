"""The operations. Each value is a float32 matrix with a row for each token.

The reference back end gives every operation its meaning.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

RowSet = Literal["tokens", "outputs"]
"""A value has a row for each token of the batch, or only for the batch's output rows."""
Activation = Literal[
    "identity",
    "silu",
    "gelu",
    "gelu_tanh",
    "quick_gelu",
    "relu",
    "relu_squared",
    "tanh",
    "sigmoid",
    "exp",
    "softplus",
]
Combination = Literal["add", "subtract", "multiply"]
EmbedIndex = Literal["tokens", "positions", "token_types"]
Reach = Literal["causal", "whole", "source"]
"""What a query sees: its sequence up to itself, all of it, or the source that it begins with."""

MOST_SINKS = 256


@dataclass(frozen=True)
class Value:
    """A range of columns in the result of one operation."""

    source: int
    rows: RowSet
    width: int
    start: int = 0

    def split(self, *widths: int) -> list["Value"]:
        """Return adjacent column ranges. They are views, and cost nothing to run."""
        if sum(widths) != self.width:
            raise ValueError(f"{self.width} columns do not split into {widths}")
        parts = []
        start = self.start
        for width in widths:
            parts.append(Value(self.source, self.rows, width, start))
            start += width
        return parts


@dataclass(frozen=True)
class Program:
    ops: tuple["Op", ...]
    result: Value
    taps: tuple[Value, ...] = ()
    """Further values that can be read after a run. They all have the same rows."""

    @property
    def outputs(self) -> tuple[Value, ...]:
        return (self.result, *self.taps)


@dataclass(frozen=True)
class Slot:
    """Where an operation keeps its state."""

    group: int
    layer: int


@dataclass(frozen=True)
class _Op:
    out: Value

    def inputs(self) -> Iterator[Value]:
        for name, field in vars(self).items():
            if name != "out" and isinstance(field, Value):
                yield field


@dataclass(frozen=True)
class Embed(_Op):
    """Look up a row of a matrix. A negative token takes a row of the batch's features instead."""

    table: str | None
    index: EmbedIndex = "tokens"
    offset: int = 0


@dataclass(frozen=True)
class Constant(_Op):
    """A vector, in every row."""

    weight: str


@dataclass(frozen=True)
class Input(_Op):
    """The rows that are sent to a branch."""


@dataclass(frozen=True)
class Linear(_Op):
    """x times a weight's transpose, plus bias. Passes fold in the rest."""

    x: Value
    weight: str
    bias: str | None = None
    function: Activation = "identity"
    gated: bool = False
    residual: Value | None = None


@dataclass(frozen=True)
class Activate(_Op):
    """function(x * before) * after"""

    x: Value
    function: Activation
    before: float = 1.0
    after: float = 1.0


@dataclass(frozen=True)
class Gate(_Op):
    """The function of the first half of the columns, times the second half."""

    x: Value
    function: Activation


@dataclass(frozen=True)
class Combine(_Op):
    """`b` may have a single column."""

    how: Combination
    a: Value
    b: Value


@dataclass(frozen=True)
class Norm(_Op):
    """Bring each `group` of columns to a mean square of 1. Weights and biases repeat as needed."""

    x: Value
    group: int
    epsilon: float
    centers: bool
    weight: str | None
    bias: str | None


@dataclass(frozen=True)
class Rotation(_Op):
    """The cosines, then the sines, of each position times each frequency, all times `scale`."""

    frequencies: tuple[float, ...]
    scale: float


@dataclass(frozen=True)
class Rope(_Op):
    """Rotate as much of each head as the rotation is wide, pairing its halves or its neighbours."""

    x: Value
    rotation: Value
    head_size: int
    pairs_neighbours: bool


@dataclass(frozen=True)
class DistanceBias:
    """A learned number for each head and bucket of distances."""

    weight: str
    """A vector of [bucket, head]."""
    buckets: tuple[int, ...]
    """From the furthest distance back to as far ahead. Further ones count as those."""


@dataclass(frozen=True)
class AttentionStyle:
    head_size: int
    scale: float
    reach: Reach = "causal"
    window: int | None = None
    """The most positions that a query sees, its own included, apart from the first `sinks`."""
    sinks: int = 0
    softcap: float | None = None
    slopes: tuple[float, ...] = ()
    """ALiBi: a score gains its head's slope times the key's position less the query's."""
    distance_bias: DistanceBias | None = None


@dataclass(frozen=True)
class Attention(_Op):
    """Store the keys and values, if any, then attend with the queries, if any.

    Without a slot nothing is kept, and the batch must hold whole sequences.
    """

    queries: Value | None
    keys: Value | None
    values: Value | None
    kv_heads: int
    style: AttentionStyle
    slot: Slot | None


@dataclass(frozen=True)
class Convolve(_Op):
    """Each column over its latest rows, by a vector of [column, tap]. None takes the row before."""

    x: Value
    weight: str | None
    taps: int
    slot: Slot


@dataclass(frozen=True)
class Recurrence(_Op):
    """Linear attention, with a matrix S of [key, value] for each head of values.

    With a bonus, as in RWKV: out = q (S + diag(bonus) k'v), then S = diag(decay) S + k'v.
    Otherwise the gated delta rule: S = decay S, then S += strength k'(v - k S), and out = q S.
    """

    queries: Value
    keys: Value
    values: Value
    decay: Value
    strength: Value | None
    bonus: str | None
    key_size: int
    value_size: int
    slot: Slot


@dataclass(frozen=True)
class Branches(_Op):
    """`base` plus what some of the programs make of x.

    With scores, each row takes the `chosen` best, weighed by their softmax. Otherwise it takes the
    program of its adapter, if there is one.
    """

    x: Value
    programs: tuple[Program | None, ...]
    base: Value | None = None
    scores: Value | None = None
    chosen: int = 0
    normalizes: bool = False
    """Whether the weights of the chosen programs add up to 1."""


@dataclass(frozen=True)
class OutputRows(_Op):
    """Keep the rows that the batch asks for. A wider result has the next ones beside each."""

    x: Value


@dataclass(frozen=True)
class MeanRows(_Op):
    """The mean of each sequence, from its one output row on."""

    x: Value


@dataclass(frozen=True)
class Exchange(_Op):
    """The sum of every rank's x, or with `edges` their x side by side."""

    x: Value
    edges: tuple[int, ...] | None = None
    is_last: bool = False
    """Whether only rank 0 needs the result."""

    def own_columns(self, rank: int) -> slice:
        return slice(None) if self.edges is None else slice(*self.edges[rank : rank + 2])


Op = (
    Embed
    | Constant
    | Input
    | Linear
    | Activate
    | Gate
    | Combine
    | Norm
    | Rotation
    | Rope
    | Attention
    | Convolve
    | Recurrence
    | Branches
    | OutputRows
    | MeanRows
    | Exchange
)
