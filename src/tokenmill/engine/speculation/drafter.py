"""What every source of guesses offers. A wrong guess costs time, and changes no output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence as Items
from typing import NamedTuple

from tokenmill.contracts.batch import Batch
from tokenmill.scheduler.draft_tree import DraftNode
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.step_plan import Work


class Guess(NamedTuple):
    token: int
    confidence: float
    """From 0 to 1. It need only rank guesses: how often each level is right gets measured."""


class Drafter(ABC):
    @abstractmethod
    def guess(self, nodes: Items[DraftNode], width: int) -> Items[Items[Guess]]:
        """For each node, up to `width` different tokens that may follow it, the likeliest first.

        The nodes are equally deep in their trees, their parents were in the call before, and their
        pages are reserved.
        """

    def lag(self, sequence: Sequence) -> int:
        """How many of the sequence's computed tokens it must still read before it can guess."""
        return 0

    def catch_up(self, sequence: Sequence, most_tokens: int) -> int:
        """Read up to so many of those tokens, and return their number."""
        return 0

    def observe(self, batch: Batch) -> None:
        """The target has just run this batch."""
        return

    def follow(self, works: Items[Work]) -> None:
        """The sequences of these works have taken their step's tokens, and some may have ended."""
        return

    def forget_page(self, group: int, page: int) -> None:
        """The target's page was filled from elsewhere, and not by a batch."""
        return

    def reset(self) -> None:
        """Forget the text of earlier requests."""
        return
