"""Batches passages, without padding, and runs them a slice of time at once."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np

from tokenmill.contracts.backend import Executor
from tokenmill.contracts.batch import F32, I32, Batch, indices
from tokenmill.contracts.prompt import Passage


@dataclass(frozen=True)
class _Job:
    owner: object
    passage: Passage
    take: Callable[[F32], None]


class Encoder:
    """Requests take turns, so that one with thousands of passages holds up no other."""

    def __init__(self, executor: Executor, rows: int) -> None:
        self._executor = executor
        self._rows = rows
        self._queues: OrderedDict[object, deque[_Job]] = OrderedDict()
        self._jobs: list[_Job] = []
        self._awaited: set[object] = set()
        self._run: Generator[None, None, F32] | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._queues or self._awaited)

    @property
    def owners_at_work(self) -> list[object]:
        return list(self._awaited)

    def add(self, owner: object, passage: Passage, take: Callable[[F32], None]) -> None:
        self._queues.setdefault(owner, deque()).append(_Job(owner, passage, take))

    def cancel(self, owner: object) -> None:
        self._queues.pop(owner, None)
        self._awaited.discard(owner)
        if not self._awaited:
            self._jobs, self._run = [], None

    def advance(self, seconds: float) -> None:
        if self._run is None:
            self._jobs = self._next_jobs()
            self._awaited = {job.owner for job in self._jobs}
            passages = [job.passage for job in self._jobs]
            self._run = self._executor.encode(passages[0].program, passage_batch(passages), seconds)
        try:
            next(self._run)
        except StopIteration as finished:
            self._hand_out(finished.value.copy())

    def _hand_out(self, rows: F32) -> None:
        jobs, awaited = self._jobs, self._awaited
        self._jobs, self._awaited, self._run = [], set(), None
        for job in jobs:
            count = len(job.passage.out_rows)
            if job.owner in awaited:
                job.take(rows[:count])
            rows = rows[count:]

    def _next_jobs(self) -> list[_Job]:
        jobs: list[_Job] = []
        room = self._rows
        while self._queues:
            owner, queue = next(iter(self._queues.items()))
            passage = queue[0].passage
            if jobs and (len(passage.tokens) > room or passage.program != jobs[0].passage.program):
                break
            jobs.append(queue.popleft())
            room -= len(passage.tokens)
            self._queues.move_to_end(owner)
            if not queue:
                del self._queues[owner]
        return jobs


def passage_batch(passages: Sequence[Passage]) -> Batch:
    def joined(own: Callable[[Passage], Sequence[int]]) -> I32:
        return np.fromiter(chain.from_iterable(map(own, passages)), np.int32)

    starts = [0, *accumulate(len(passage.tokens) for passage in passages)]
    tokens = joined(lambda passage: passage.tokens)
    features = [passage.features() for passage in passages if passage.features is not None]
    tokens[tokens < 0] = -1 - np.arange(sum(map(len, features)))
    return Batch(
        tokens=tokens,
        positions=joined(lambda passage: passage.positions or range(len(passage.tokens))),
        row_starts=indices(starts),
        past_lens=np.zeros(len(passages), np.int32),
        page_tables=(),
        out_rows=indices(
            [
                start + row
                for start, own in zip(starts, passages, strict=False)
                for row in own.out_rows
            ]
        ),
        features=np.concatenate(features) if features else None,
        token_types=joined(lambda passage: passage.token_types or [0] * len(passage.tokens)),
    )


def run_whole(executor: Executor, program: str, batch: Batch) -> F32:
    """Run a program to its end, with no step in between."""
    run = executor.encode(program, batch, math.inf)
    while True:
        try:
            next(run)
        except StopIteration as finished:
            result: F32 = finished.value
            return result
