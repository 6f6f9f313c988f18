"""Decides which tokens to draft: those that raise the expected tokens a second.

The trees of a step grow together, by one level for each call of the drafter.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenmill.engine.speculation.drafter import Drafter, Guess
from tokenmill.engine.speculation.estimates import Acceptance, StepCost
from tokenmill.scheduler.draft_pages import add_node
from tokenmill.scheduler.draft_tree import DraftNode
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.step_plan import StepPlan, Work

_LONGEST_DRAFT = 16
# A drafter that has not paid gets another try after so many steps.
_STEPS_BETWEEN_PROBES = 48
# No guess is surer than this.
_BEST_CHANCE = 0.9
# Where the depth is not fixed, a level shares the spare rows with so many, itself included.
_SHARING_LEVELS = 4


@dataclass(eq=False)
class Draft:
    """What was guessed for one work, kept until the step shows which guesses were right."""

    work: Work
    deepest: int
    """The position of its last level."""
    guesses: dict[DraftNode, list[Guess]] = field(default_factory=dict)
    """What may follow each node. Guesses that were left out of the step are still scored."""


@dataclass(frozen=True)
class _Leaf:
    draft: Draft
    node: DraftNode
    chance: float
    """The probability that the node and all its ancestors are right."""


@dataclass(frozen=True)
class _Candidate:
    parent: _Leaf
    token: int
    chance: float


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
    def __init__(self, drafter: Drafter, fixed_length: int = 0, tree_width: int = 1) -> None:
        """A node has up to `tree_width` children. A `fixed_length` is the depth of every tree."""
        self.drafter = drafter
        self._fixed_length = fixed_length
        self._tree_width = tree_width
        self._cost = StepCost()
        # A first guess is right more often than a second of the same confidence.
        self._acceptance_by_rank = [Acceptance() for _ in range(tree_width)]
        self._round_seconds: dict[int, float] = {}
        self._idle_steps = 0

    def draft(
        self, plan: StepPlan, scheduler: Scheduler, room: Callable[[Work], int]
    ) -> list[Draft]:
        """Fill in the drafts of the plan's works. `room` gives the greatest depth for each."""
        step = _Step(self._cost, plan.rows, plan.rows)
        if not self._fixed_length and not (self._cost.seconds(1) and step.threshold < _BEST_CHANCE):
            return []
        if self._fixed_length and plan.rows == len(plan.work):
            # The plan's budget paces prefill by time. A step without prefill keeps the given shape.
            limits = scheduler.limits
            plan.spare_rows = min(limits.chunk_tokens, limits.capacity.out_rows - limits.sequences)
        longest = self._fixed_length or _LONGEST_DRAFT
        rooms = ((work, min(longest, room(work))) for work in plan.work)
        drafts = [Draft(work, work.start + own) for work, own in rooms if own > 0]
        leaves = [_Leaf(d, DraftNode.root_of(d.work.sequence), 1.0) for d in drafts]
        self._idle_steps += bool(leaves)
        while leaves and plan.spare_rows and self._round_pays(leaves, step):
            self._idle_steps = 0
            leaves = self._add_level(self._candidates(leaves, step), step, plan, scheduler)
        return drafts

    def observe(self, drafts: list[Draft], rows: int, seconds: float) -> None:
        """Update the estimates from a step with these drafts, once its tokens are accepted."""
        self._cost.observe(rows, seconds)
        for draft in drafts:
            actual = draft.work.sequence.tokens[draft.work.end :]
            for node, guesses in draft.guesses.items():
                path = node.guessed_tokens()
                if len(path) < len(actual) and path == actual[: len(path)]:
                    for guess, acceptance in zip(guesses, self._acceptance_by_rank, strict=False):
                        acceptance.observe(guess.confidence, guess.token == actual[len(path)])

    def _round_pays(self, leaves: list[_Leaf], step: _Step) -> bool:
        if self._fixed_length or self._idle_steps >= _STEPS_BETWEEN_PROBES:
            return True
        threshold = step.threshold
        tokens = sum(
            leaf.chance * acceptance.mean_excess(threshold / leaf.chance)
            for leaf in leaves
            for acceptance in self._acceptance_by_rank
        )
        return tokens * step.token_seconds > self._usual_seconds(len(leaves))

    def _usual_seconds(self, nodes: int) -> float:
        """How long the drafter takes for so many nodes, or for the next fewer that were seen."""
        known = max((count for count in self._round_seconds if count <= nodes), default=0)
        return self._round_seconds.get(known, 0)

    def _candidates(self, leaves: list[_Leaf], step: _Step) -> list[_Candidate]:
        """The drafter's guesses for the next level, the likeliest first."""
        start = time.perf_counter()
        guesses = self.drafter.guess([leaf.node for leaf in leaves], self._tree_width)
        seconds = time.perf_counter() - start
        # A round that catches up with a prompt is slow only once, so the estimate rises slowly.
        usual = min(seconds, 1.1 * (self._usual_seconds(len(leaves)) or 1e-3))
        self._round_seconds[len(leaves)] = usual
        step.drafting_seconds += usual
        candidates = []
        for leaf, own in zip(leaves, guesses, strict=True):
            leaf.draft.guesses[leaf.node] = list(own)
            for guess, acceptance in zip(own, self._acceptance_by_rank, strict=False):
                chance = leaf.chance * acceptance.chance(guess.confidence)
                candidates.append(_Candidate(leaf, guess.token, chance))
        return sorted(candidates, key=lambda candidate: -candidate.chance)

    def _add_level(
        self, candidates: list[_Candidate], step: _Step, plan: StepPlan, scheduler: Scheduler
    ) -> list[_Leaf]:
        """Add the candidates that pay to the step. Returns those that may have children."""
        leaves = []
        for candidate in self._within_share(candidates, plan.spare_rows):
            if not self._fixed_length and candidate.chance <= step.threshold:
                continue
            draft, parent = candidate.parent.draft, candidate.parent.node
            node = add_node(scheduler.groups, plan, draft.work, parent, candidate.token)
            if node is None:
                continue
            step.rows += 1
            step.expected_tokens += candidate.chance
            if node.position < draft.deepest:
                leaves.append(_Leaf(draft, node, candidate.chance))
        return leaves

    def _within_share(self, candidates: list[_Candidate], spare_rows: int) -> list[_Candidate]:
        """Each tree's best candidate, then others within this level's share of the spare rows.

        So alternatives never take the rows that the trees need to reach their depth.
        """
        best: dict[Draft, _Candidate] = {}
        others = []
        for candidate in candidates:
            if best.setdefault(candidate.parent.draft, candidate) is not candidate:
                others.append(candidate)
        levels = max((d.deepest - c.parent.node.position for d, c in best.items()), default=1)
        share = spare_rows // min(levels, self._fixed_length or _SHARING_LEVELS)
        return [*best.values(), *others[: max(0, share - len(best))]]
