"""The operations. Each value is a float32 matrix with a row for each token.

The reference back end gives every operation its meaning.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

RowSet = Literal["tokens", "outputs"]
"""A value has a row for each token of the batch, or only for the batch's output rows."""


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
class _Op:
    out: Value

    def inputs(self) -> Iterator[Value]:
        for name, field in vars(self).items():
            if name != "out" and isinstance(field, Value):
                yield field


@dataclass(frozen=True)
class Embed(_Op):
    """Look up each token's row of a matrix."""

    table: str


@dataclass(frozen=True)
class Linear(_Op):
    """x times a weight's transpose, plus bias. Passes fold in a SwiGLU and a residual."""

    x: Value
    weight: str
    bias: str | None = None
    gated: bool = False
    residual: Value | None = None


@dataclass(frozen=True)
class Add(_Op):
    a: Value
    b: Value


@dataclass(frozen=True)
class SwiGlu(_Op):
    """SiLU of the first half of the columns, times the second half."""

    x: Value


@dataclass(frozen=True)
class RmsNorm(_Op):
    """Normalise each run of as many columns as the weight has values."""

    x: Value
    weight: str
    epsilon: float


@dataclass(frozen=True)
class Rotation(_Op):
    """The cosines, then the sines, of each position times each frequency, all times `scale`."""

    frequencies: tuple[float, ...]
    scale: float


@dataclass(frozen=True)
class Rope(_Op):
    """Rotate each head, pairing its first half with its second."""

    x: Value
    rotation: Value


@dataclass(frozen=True)
class Attention(_Op):
    """Store the keys and values in the paged cache, then attend causally to all that it holds."""

    queries: Value
    keys: Value
    values: Value
    head_size: int
    scale: float
    state_group: int
    layer: int
    """The index among the state group's layers."""


@dataclass(frozen=True)
class OutputRows(_Op):
    """Keep only the rows whose result the batch asks for."""

    x: Value


Op = Embed | Linear | Add | SwiGlu | RmsNorm | Rotation | Rope | Attention | OutputRows
