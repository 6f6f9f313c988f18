"""What every source of guesses offers. A wrong guess costs time, and changes no output."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tokenmill.contracts.batch import Batch
from tokenmill.scheduler.step_plan import Work


class Guess(NamedTuple):
    token: int
    confidence: float
    """From 0 to 1. It need only rank guesses: how often each level is right gets measured."""


class Drafter(Protocol):
    def guess(self, works: Sequence[Work]) -> Sequence[Guess | None]:
        """The token after each work's draft so far. The pages for that draft are reserved."""

    def observe(self, batch: Batch) -> None:
        """The target has just run this batch."""
