"""Decides how many tokens to draft: as many as raise the expected tokens a second."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenmill.engine.speculation.drafter import Drafter, Guess
from tokenmill.engine.speculation.estimates import Acceptance, StepCost
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.step_plan import StepPlan, Work

_LONGEST_DRAFT = 16
# A drafter that has not paid gets another try after so many steps.
_STEPS_BETWEEN_PROBES = 48
# No guess is surer than this.
_BEST_CHANCE = 0.9


@dataclass
class _Draft:
    work: Work
    room: int
    reach: float = 1.0
    """The chance that all of its tokens so far are right."""
    guesses: list[Guess] = field(default_factory=list)
    """The last may have been left out of the step. It is still scored."""


@dataclass
class _Step:
    """A step as it is drafted."""

    cost: StepCost
    rows: int
    expected_tokens: float
    drafting_seconds: float = 0.0

    @property
    def token_seconds(self) -> float:
        return (self.cost.seconds(self.rows) + self.drafting_seconds) / self.expected_tokens

    @property
    def threshold(self) -> float:
        """The chance above which one more row pays."""
        return (
            self.cost.seconds(self.rows + 1) - self.cost.seconds(self.rows)
        ) / self.token_seconds


class Speculator:
    def __init__(self, drafter: Drafter, fixed_length: int = 0) -> None:
        self.drafter = drafter
        self._fixed_length = fixed_length
        self._cost = StepCost()
        self._acceptance = Acceptance()
        self._round_seconds: dict[int, float] = {}
        self._idle_steps = 0
        self._drafts: list[_Draft] = []

    def draft(self, plan: StepPlan, scheduler: Scheduler, room: Callable[[Work], int]) -> None:
        """Fill in the drafts of the plan's works. `room` gives the most tokens for each."""
        self._drafts = []
        step = _Step(self._cost, plan.rows, plan.rows)
        if not self._fixed_length and not (self._cost.seconds(1) and step.threshold < _BEST_CHANCE):
            return
        longest = self._fixed_length or _LONGEST_DRAFT
        rooms = ((work, min(longest, room(work))) for work in plan.work)
        self._drafts = growing = [_Draft(work, own) for work, own in rooms if own > 0]
        self._idle_steps += bool(growing)
        while growing and plan.spare_rows and self._round_pays(growing, step):
            self._idle_steps = 0
            guesses = self._guess(growing, step)
            growing = [
                draft
                for draft, guess in zip(growing, guesses, strict=True)
                if guess is not None and self._take(draft, guess, step, plan, scheduler)
            ]

    def observe(self, rows: int, seconds: float) -> None:
        """The step has run, and its tokens are accepted."""
        self._cost.observe(rows, seconds)
        for draft in self._drafts:
            actual = draft.work.sequence.tokens[draft.work.end :]
            for guess, token in zip(draft.guesses, actual, strict=False):
                self._acceptance.observe(guess.confidence, guess.token == token)
                if guess.token != token:
                    break
        self._drafts = []

    def _round_pays(self, drafts: list[_Draft], step: _Step) -> bool:
        if self._fixed_length or self._idle_steps >= _STEPS_BETWEEN_PROBES:
            return True
        threshold = step.threshold
        tokens = sum(d.reach * self._acceptance.mean_excess(threshold / d.reach) for d in drafts)
        return tokens * step.token_seconds > self._round_seconds.get(len(drafts), 0)

    def _guess(self, drafts: list[_Draft], step: _Step) -> list[Guess | None]:
        start = time.perf_counter()
        guesses = list(self.drafter.guess([draft.work for draft in drafts]))
        seconds = time.perf_counter() - start
        # A round that catches up with a prompt is slow only once, so the estimate rises slowly.
        usual = min(seconds, 1.1 * self._round_seconds.get(len(drafts), 1e-3))
        self._round_seconds[len(drafts)] = usual
        step.drafting_seconds += usual
        return guesses

    def _take(
        self, draft: _Draft, guess: Guess, step: _Step, plan: StepPlan, scheduler: Scheduler
    ) -> bool:
        """Add the guess to the step if it pays. Returns whether another may follow it."""
        draft.guesses.append(guess)
        draft.reach *= self._acceptance.chance(guess.confidence)
        pays = self._fixed_length or draft.reach > step.threshold
        if not (pays and scheduler.add_draft(plan, draft.work, guess.token)):
            return False
        step.rows += 1
        step.expected_tokens += draft.reach
        return len(draft.work.draft) < draft.room
