"""Beam search, with the scores and the stopping rules of transformers.

A beam is plain data. To the scheduler, a search is a few ordinary sequences, each of which
computes one beam's next row and then moves on to another through the prefix cache. So a search
goes on, with the same result, however few of its sequences find room in the batch.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tokenmill.contracts.errors import ConstraintError
from tokenmill.contracts.request import Delta, SamplingParams
from tokenmill.contracts.sampling import Records
from tokenmill.engine.choice import Choice, RowSampling, ScoredRow, checked_token, scoring
from tokenmill.engine.logits_processors import LogitsProcessors
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.step_plan import Work


@dataclass(eq=False)
class Beam:
    """A reply so far, as a node in the tree of all that the search has tried."""

    parent: "Beam | None"
    row: ScoredRow
    """Its last token, and the alternatives that the request asks for. The root has none."""
    length: int
    score: float
    """The sum of its tokens' log probabilities, after the logits processors."""

    @property
    def token(self) -> int:
        return self.row[0][0]

    def rows(self) -> list[ScoredRow]:
        rows, beam = [], self
        while beam.parent is not None:
            rows.append(beam.row)
            beam = beam.parent
        return rows[::-1]


@dataclass(eq=False)
class _OpenBeam:
    """A beam of the present round, with what it takes to extend it."""

    beam: Beam
    processors: LogitsProcessors
    params: SamplingParams
    next_row: ScoredRow | None = None

    @cached_property
    def adjustments(self) -> Records:
        is_early = self.beam.length < self.params.min_tokens
        return self.processors.records(self.params.stop_tokens if is_early else ())

    @property
    def candidates(self) -> int:
        """How many of the likeliest tokens to fetch, so that the best ones are among them.

        Each adjustment lowers one token's score, and so may call for one more candidate.
        """
        params = self.params
        assert params.beams is not None
        count = self._most_children + len(self.adjustments)
        return min(max(count, params.top_logprobs or 0), params.beams.vocabulary_size)

    @property
    def _most_children(self) -> int:
        assert self.params.beams is not None
        return self.params.beams.width + len(self.params.stop_tokens)

    def sampling(self, position: int) -> RowSampling:
        forced = self.processors.forced_tokens
        return scoring(position, forced[0] if forced else 0, self.candidates)

    def children(self) -> Iterator[Beam]:
        assert self.next_row is not None
        given, *likeliest = self.next_row[: 1 + self.candidates]  # A batch pads its rows.
        if self.processors.forced_tokens:
            logprobs, scores = dict([given]), {given[0]: 0.0}
        else:
            logprobs, scores = dict(likeliest), dict(likeliest)
            # As in transformers, they act on log probabilities, which are never positive.
            for token, penalty, bias in self.adjustments.tolist():
                if token in scores:
                    scores[token] = scores[token] * penalty + bias
        beam, alternatives = self.beam, likeliest[: self.params.top_logprobs or 0]
        # A penalty over a long prompt gives thousands of candidates, of which few can go on.
        for token in heapq.nlargest(self._most_children, scores, key=scores.__getitem__):
            if (score := scores[token]) > -math.inf:
                row = [(token, logprobs[token]), *alternatives]
                yield Beam(beam, row, beam.length + 1, beam.score + score)

    def extended_by(self, child: Beam) -> "_OpenBeam":
        processors = self.processors.copy()
        processors.count(child.token)
        return _OpenBeam(child, processors, self.params)


class BeamScorer(Choice):
    """One of a search's sequences. It reports nothing to the caller."""

    task: _OpenBeam | None = None
    """The beam whose next row is awaited."""
    beam: Beam | None = None
    """The beam whose tokens the sequence has."""

    def sampling_at(self, position: int) -> RowSampling:
        assert self.task is not None
        return self.task.sampling(position)

    def draft_room(self, work: Work) -> int:
        return 0

    def accept_all(self, work: Work, rows: list[ScoredRow]) -> tuple[list[Delta], int]:
        if rows:
            assert self.task is not None
            checked_token(rows[0][0][0])
            self.task.next_row, self.task = rows[0], None
        return [], 0

    def take(self, task: _OpenBeam) -> None:
        self.task, self.beam = task, task.beam
        # The scheduler gives no chained row to a sequence that has reached its `max_length`.
        self.sequence.max_length = self.prompt_length + task.beam.length


class BeamSearch:
    """The search for one prompt. Its best replies go to `choices`, which are never scheduled."""

    def __init__(
        self, params: SamplingParams, scorers: list[BeamScorer], choices: list[Choice]
    ) -> None:
        assert params.beams is not None
        self.scorers = scorers
        self._choices = choices
        self._params, self._beams = params, params.beams
        first = choices[0]
        self._max_tokens = first.sequence.max_length - first.prompt_length
        # transformers counts a forced first token as generated. Here it is part of the prompt.
        source = first.prompt.source_length
        self._forced_start = first.prompt_length - source - 1 if source else 0
        self._round = [_OpenBeam(Beam(None, (), 0, 0.0), first.start_processors(), params)]
        self._finished: list[Beam] = []
        for scorer in scorers:
            scorer.take(self._round[0])

    @property
    def has_begun(self) -> bool:
        return not self._round or self._round[0].beam.length > 0

    @property
    def is_done(self) -> bool:
        return not self._round

    def advance(self, scheduler: Scheduler) -> bool:
        """End a round that has all its rows, and give out work. Returns whether there was any."""
        if all(own.next_row is not None for own in self._round):
            self._round = self._next_round()
        running = [own for own in self.scorers if own.sequence.block_tables]
        taken = {own.task for own in running}
        tasks = [own for own in self._round if own.next_row is None and own not in taken]
        idle = [own for own in running if own.task is None and not own.sequence.pending]
        has_work = bool(tasks and idle)
        # A sequence keeps its pages, unless other beams go on from them too.
        children = Counter(task.beam.parent for task in tasks)
        for task in [own for own in tasks if children[own.beam.parent] == 1]:
            if scorer := next((own for own in idle if own.beam is task.beam.parent), None):
                scorer.take(task)
                scorer.sequence.tokens.append(task.beam.token)
                tasks.remove(task)
                idle.remove(scorer)
        changes = {}
        for scorer, task in zip(idle, tasks, strict=False):
            scorer.take(task)
            reply = [row[0][0] for row in task.beam.rows()]
            changes[scorer.sequence] = [*scorer.prompt.tokens, *reply]
        scheduler.replace_tokens(changes)
        return has_work

    def deltas(self) -> list[Delta]:
        """Give each choice a reply, as if it had sampled those tokens."""
        if len(self._finished) < len(self._choices):
            raise ConstraintError("The request's settings leave fewer replies than it asks for.")
        deltas = []
        for choice, beam in zip(self._choices, self._finished, strict=False):
            choice.sequence.cached_tokens = self.scorers[0].sequence.cached_tokens
            positions = range(choice.prompt_length - 1, choice.prompt_length - 1 + beam.length)
            work = Work(choice.sequence, positions.start, positions.stop, positions)
            deltas += choice.accept_all(work, beam.rows())[0]
        return deltas

    def _next_round(self) -> list[_OpenBeam]:
        width = self._beams.width
        candidates = [(child, own) for own in self._round for child in own.children()]
        candidates.sort(key=lambda pair: -pair[0].score)
        following: list[_OpenBeam] = []
        for rank, (child, parent) in enumerate(candidates):
            if child.token in self._params.stop_tokens or child.length == self._max_tokens:
                if rank < width:
                    self._finished.append(child)
            elif len(following) < width:
                following.append(parent.extended_by(child))
        self._finished.sort(key=lambda beam: -self._normalized(beam.score, beam.length))
        del self._finished[width:]
        return following if following and self._may_improve(following[0].beam) else []

    def _may_improve(self, best: Beam) -> bool:
        beams = self._beams
        if len(self._finished) < beams.width:
            return True
        if beams.early_stopping is True:
            return False
        is_thorough = beams.early_stopping == "never" and beams.length_penalty > 0
        hoped = self._normalized(best.score, self._max_tokens if is_thorough else best.length)
        worst = self._finished[-1]
        return hoped > self._normalized(worst.score, worst.length)

    def _normalized(self, score: float, length: int) -> float:
        return score / math.pow(length + self._forced_start, self._beams.length_penalty)
