"""What every source of guesses offers. A wrong guess costs time, and changes no output."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tokenmill.contracts.batch import Batch
from tokenmill.scheduler.draft_tree import DraftNode


class Guess(NamedTuple):
    token: int
    confidence: float
    """From 0 to 1. It need only rank guesses: how often each level is right gets measured."""


class Drafter(Protocol):
    def guess(self, nodes: Sequence[DraftNode], width: int) -> Sequence[Sequence[Guess]]:
        """For each node, up to `width` different tokens that may follow it, the likeliest first.

        The nodes are equally deep in their trees, their parents were in the call before, and their
        pages are reserved.
        """

    def observe(self, batch: Batch) -> None:
        """The target has just run this batch."""
