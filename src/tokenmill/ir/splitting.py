"""The terms in which an operation says how tensor parallelism splits it.

The scheme is Megatron-LM's (Shoeybi et al., 2019): each rank computes some of the columns between
two matrix products, and an all-reduce adds up the ranks' terms of the second product.
"""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.ir.weights import WeightSpec

Columns = NDArray[np.intp]
"""Indices in rising order."""


class Heads(NamedTuple):
    """A result's columns as heads. Consecutive heads form groups, each of which shares its keys."""

    size: int
    groups: int


class WeightSlicer(Protocol):
    """Declares one rank's slices of weights, and gives the names by which to read them."""

    rank: int

    def spec(self, name: str) -> WeightSpec: ...

    def rows(self, name: str, rows: Columns) -> str:
        """Some rows of a matrix, or values of a vector. For a stack, `rows` is [member, row]."""

    def columns(self, name: str, span: range) -> str:
        """Some columns of a matrix, in their stored order."""

    def input_share(self, stack: str) -> tuple[str, Columns] | None:
        """This rank's columns of a stack, and the inputs that they multiply, as [member, input].

        None if the members' formats or sizes allow no split.
        """


def whole_units(columns: Columns, size: int) -> Columns | None:
    """The numbers of the heads or groups that these columns make up. None if one is incomplete."""
    units = np.unique(columns // size)
    return units if len(units) * size == len(columns) else None


def columns_of(units: Columns, size: int) -> Columns:
    """The columns of these heads or groups."""
    return (units[:, None] * size + np.arange(size)).ravel()


def groups_of(heads: Columns, heads_per_group: int) -> Columns | None:
    """The groups that these heads belong to. None unless each has equally many of the heads."""
    groups, counts = np.unique(heads // heads_per_group, return_counts=True)
    return groups if counts.min() == counts.max() else None
