"""How a grammar limits the tokens of a reply."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint32]
"""Bit t % 32 of word t // 32 says whether token t is allowed."""


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


def mask_of(tokens: Sequence[int], vocabulary_size: int) -> Mask:
    is_allowed = np.zeros(-(-vocabulary_size // 32) * 32, np.bool_)
    is_allowed[list(tokens)] = True
    return np.packbits(is_allowed, bitorder="little").view(np.uint32)


class Constraint(Protocol):
    """One reply's place in a grammar. Its methods raise ConstraintError where it gives up."""

    @property
    def is_complete(self) -> bool:
        """Whether nothing more may follow."""

    def mask(self) -> Mask: ...

    def advance(self, token: int) -> None: ...

    def forced(self) -> list[int]:
        """The tokens that must come next. It does not advance over them."""

    def copy(self) -> "Constraint": ...


class Grammar(Protocol):
    @property
    def first_mask(self) -> Mask: ...

    def start(self) -> Constraint: ...
