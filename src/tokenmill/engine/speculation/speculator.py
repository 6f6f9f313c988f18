"""Decides which tokens to draft: those that raise the expected tokens a second.

The trees of a step grow together, by one level a round. Lookup costs next to nothing, so it is
asked in every round. A draft model or head is asked where lookup is unsure, if that pays.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.engine.speculation.catch_up import MOST_LAG, CatchUp
from tokenmill.engine.speculation.drafter import Drafter, Guess
from tokenmill.engine.speculation.estimates import Acceptance, StepCost
from tokenmill.scheduler.draft_pages import add_node
from tokenmill.scheduler.draft_tree import DraftNode, confirmed_nodes
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.step_budget import EXTRA_OUT_ROWS
from tokenmill.scheduler.step_plan import StepPlan, Work

_LONGEST_DRAFT = 16
# A drafter that has not paid gets another try after so many steps.
_STEPS_BETWEEN_PROBES = 48
# After so many steps with drafts comes one without, to measure what they cost.
_STEPS_BETWEEN_PLAIN_STEPS = 32
# The best acceptance rate assumed. Nothing is drafted if a row needs a higher one to pay.
_BEST_CHANCE = 0.9
# Without a fixed depth, the spare rows are divided among at most this many remaining levels.
_SHARING_LEVELS = 4
# A match with this chance is taken without asking the model.
_SURE_MATCH = 0.8
# Drafts are taken to save at most this share of a token's time.
_MOST_SAVED = 0.5
# No row is cheaper than this share of its step, whatever noise says.
_LEAST_ROW_SHARE = 0.01


class _Rated(NamedTuple):
    """A guess at what follows a node, with the record of the guesses of its source and rank."""

    node: DraftNode
    guess: Guess
    acceptance: Acceptance

    @property
    def chance(self) -> float:
        return self.acceptance.chance(self.guess.confidence)


@dataclass(eq=False)
class Draft:
    """What was guessed for one work, kept until the step shows which guesses were right."""

    work: Work
    deepest: int
    """The position of its last level."""
    guesses: list[_Rated] = field(default_factory=list)
    """Those that were left out of the step are scored too."""


@dataclass(eq=False)
class _Leaf:
    draft: Draft
    node: DraftNode
    chance: float
    """The probability that the node and all its ancestors are right."""
    is_modelled: bool = True
    """Whether the model has been asked at each node of the path, so that it can go on."""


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
        seconds = self.cost.seconds(self.rows)
        row_seconds = self.cost.seconds(self.rows + 1) - seconds
        return max(row_seconds, _LEAST_ROW_SHARE * seconds) / self.token_seconds


class _Source:
    """A drafter, and how often it is right."""

    def __init__(self, drafter: Drafter, width: int) -> None:
        self.drafter = drafter
        # A first guess is right more often than a second of the same confidence.
        self.acceptance_by_rank = [Acceptance() for _ in range(width)]

    def guess(self, leaves: list[_Leaf]) -> dict[_Leaf, list[_Rated]]:
        """The guesses for each leaf that has any. Its draft keeps them, to be scored."""
        ranks = self.acceptance_by_rank
        guesses = self.drafter.guess([leaf.node for leaf in leaves], len(ranks))
        found = {}
        for leaf, own in zip(leaves, guesses, strict=True):
            if own:
                found[leaf] = [_Rated(leaf.node, *pair) for pair in zip(own, ranks, strict=False)]
                leaf.draft.guesses += found[leaf]
        return found


class Speculator:
    def __init__(
        self,
        lookup: Drafter | None,
        model: Drafter | None,
        fixed_length: int = 0,
        tree_width: int = 1,
        most_rows: int = EXTRA_OUT_ROWS,
    ) -> None:
        """A node has up to `tree_width` children. A `fixed_length` is the depth of every tree.

        The drafts of one step have at most `most_rows` tokens.
        """
        self._lookup = None if lookup is None else _Source(lookup, tree_width)
        self._model = None if model is None else _Source(model, tree_width)
        self._fixed_length = fixed_length
        self._most_rows = most_rows
        self._cost = StepCost()
        self._round_seconds: dict[int, float] = {}
        self._catch_up = None if model is None or fixed_length else CatchUp(model)
        # Whether the model would have been asked in the last step, had it read every context.
        self._wants_model = True
        self._drafting_seconds = 0.0
        self._idle_steps = 0
        self._steps_with_drafts = 0

    @property
    def drafters(self) -> list[Drafter]:
        return [source.drafter for source in (self._lookup, self._model) if source is not None]

    @property
    def only_looks_up(self) -> bool:
        """Whether it may skip steps, since no model follows them and no length was asked for."""
        return self._model is None and not self._fixed_length

    def draft(
        self, plan: StepPlan, scheduler: Scheduler, room: Callable[[Work], int]
    ) -> list[Draft]:
        """Fill in the drafts of the plan's works. `room` gives the greatest depth for each."""
        rows = plan.rows
        step = _Step(self._cost, rows, rows)
        if not self._fixed_length and not self._may_pay(step):
            self._wants_model &= rows > len(plan.work) or self._is_plain_step_due
            return []
        plan.spare_rows = min(plan.spare_rows, self._most_rows)
        longest = self._fixed_length or _LONGEST_DRAFT
        rooms = ((work, min(longest, room(work))) for work in plan.work)
        drafts = [Draft(work, work.start + own) for work, own in rooms if own > 0]
        leaves = [_Leaf(d, DraftNode.root_of(d.work.sequence), 1.0) for d in drafts]
        self._idle_steps += bool(leaves)
        while leaves and plan.spare_rows and (candidates := self._candidates(leaves, step)):
            leaves = self._add_level(candidates, step, plan, scheduler)
        self._drafting_seconds = step.drafting_seconds
        return drafts

    def observe(self, plan: StepPlan, drafts: list[Draft], seconds: float) -> None:
        """Learn from a step with these drafts, once its tokens are accepted."""
        if _only_decodes(plan):
            self._cost.observe(plan.rows, seconds)
        has_drafts = any(draft.work.draft for draft in drafts)
        self._steps_with_drafts = self._steps_with_drafts + 1 if has_drafts else 0
        for draft in drafts:
            actual = draft.work.sequence.tokens[draft.work.end :]
            for node, guess, acceptance in draft.guesses:
                path = node.guessed_tokens()
                if len(path) < len(actual) and path == actual[: len(path)]:
                    acceptance.observe(guess.confidence, guess.token == actual[len(path)])
        for drafter in self.drafters:
            drafter.follow(plan.work)
        if self._catch_up is not None:
            self._catch_up.earn(seconds, self._saved_seconds(plan, drafts, seconds))
            if self._wants_model:
                token_seconds = self._cost.seconds(1) or seconds  # Before any decoding, a bound.
                sequences = (work.sequence for work in plan.work)
                self._catch_up.run(sequences, _MOST_SAVED * token_seconds)

    def forget_page(self, group: int, page: int) -> None:
        for drafter in self.drafters:
            drafter.forget_page(group, page)

    def reset(self) -> None:
        for drafter in self.drafters:
            drafter.reset()

    @property
    def _is_plain_step_due(self) -> bool:
        return self._steps_with_drafts >= _STEPS_BETWEEN_PLAIN_STEPS or not self._cost.seconds(1)

    def _may_pay(self, step: _Step) -> bool:
        return not self._is_plain_step_due and step.threshold < _BEST_CHANCE

    def _saved_seconds(self, plan: StepPlan, drafts: list[Draft], seconds: float) -> float:
        """What the step's tokens would have taken without drafts, less what they took."""
        if not any(draft.work.draft for draft in drafts) or not _only_decodes(plan):
            return 0.0
        streams = len(plan.work)
        confirmed = sum(len(list(confirmed_nodes(draft.work.draft))) for draft in drafts)
        plain = self._cost.seconds(streams) * (streams + confirmed) / streams
        return plain - seconds - self._drafting_seconds

    def _candidates(self, leaves: list[_Leaf], step: _Step) -> list[_Candidate]:
        """The guesses for the next level, the likeliest first."""
        found = {} if self._lookup is None else self._lookup.guess(leaves)
        if not found and self._model is None:
            return []
        sure = {leaf for leaf, own in found.items() if own[0].chance >= _SURE_MATCH}
        asked = [leaf for leaf in leaves if leaf.is_modelled and leaf not in sure]
        asked = [] if self._model is None else self._ask_if_it_pays(self._model, asked, step, found)
        for leaf in leaves:
            leaf.is_modelled = leaf in asked
        candidates = [
            _Candidate(leaf, rated.guess.token, leaf.chance * rated.chance)
            for leaf, own in found.items()
            for rated in own
        ]
        return sorted(candidates, key=lambda candidate: -candidate.chance)

    def _ask_if_it_pays(
        self, model: _Source, leaves: list[_Leaf], step: _Step, found: dict[_Leaf, list[_Rated]]
    ) -> list[_Leaf]:
        """Add the model's guesses to `found`, and return the leaves for which it was asked."""
        is_probe = False
        if leaves and self._catch_up is not None:
            is_probe_due = self._idle_steps >= _STEPS_BETWEEN_PROBES
            if leaves[0].node.parent is None:
                self._wants_model = is_probe_due or self._round_pays(model, leaves, step)
                lag = model.drafter.lag
                leaves = [leaf for leaf in leaves if lag(leaf.node.sequence) <= MOST_LAG]
            is_probe = not self._round_pays(model, leaves, step)
            if is_probe and not (is_probe_due and self._catch_up.has_credit):
                return []
        if leaves:
            start = time.perf_counter()
            found |= self._ask(model, leaves, step)
            if is_probe and self._catch_up is not None:
                self._catch_up.spend(time.perf_counter() - start)
        return leaves

    def _round_pays(self, model: _Source, leaves: list[_Leaf], step: _Step) -> bool:
        threshold = step.threshold
        tokens = sum(
            leaf.chance * acceptance.mean_excess(threshold / leaf.chance)
            for leaf in leaves
            for acceptance in model.acceptance_by_rank
        )
        return tokens * step.token_seconds > self._usual_seconds(len(leaves))

    def _usual_seconds(self, nodes: int) -> float:
        """How long the model takes for so many nodes, or for the next fewer that were seen."""
        known = max((count for count in self._round_seconds if count <= nodes), default=0)
        return self._round_seconds.get(known, 0)

    def _ask(self, model: _Source, leaves: list[_Leaf], step: _Step) -> dict[_Leaf, list[_Rated]]:
        start = time.perf_counter()
        found = model.guess(leaves)
        seconds = time.perf_counter() - start
        # A round that catches up with a prompt is slow only once, so the estimate rises slowly.
        usual = min(seconds, 1.1 * (self._usual_seconds(len(leaves)) or 1e-3))
        self._round_seconds[len(leaves)] = usual
        step.drafting_seconds += usual
        self._idle_steps = 0
        return found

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
                leaves.append(_Leaf(draft, node, candidate.chance, candidate.parent.is_modelled))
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


def _only_decodes(plan: StepPlan) -> bool:
    return not [work for work in plan.work if work.end - work.start > 1]
