"""How a grammar limits the tokens of a reply."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint32]
"""Bit t % 32 of word t // 32 says whether token t is allowed."""


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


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
