"""Runs encoders beside the steps: for embeddings, for images, and for an encoder-decoder's source.

Inputs are batched without padding, and a batch runs in slices of time.
"""

import math
import sys
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain

import numpy as np

from tokenmill.contracts.backend import Executor
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import GenerationError
from tokenmill.contracts.prompt import Attachment, EncoderInput
from tokenmill.contracts.request import EncodeRequest, RequestStats, Update
from tokenmill.ir.arrays import F32, I32, indices

NO_BARRIER = sys.maxsize


@dataclass(frozen=True)
class _Job:
    owner: object
    encoder_input: EncoderInput
    take: Callable[[F32], None]


class Encoder:
    """Batches inputs round-robin by request, so that one with thousands holds up no other."""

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

    def add(self, owner: object, encoder_input: EncoderInput, take: Callable[[F32], None]) -> None:
        self._queues.setdefault(owner, deque()).append(_Job(owner, encoder_input, take))

    def cancel(self, owner: object) -> None:
        self._queues.pop(owner, None)
        self._awaited.discard(owner)
        if not self._awaited:
            self._jobs, self._run = [], None

    def advance(self, seconds: float) -> None:
        if self._run is None:
            self._jobs = self._next_jobs()
            self._awaited = {job.owner for job in self._jobs}
            encoder_inputs = [job.encoder_input for job in self._jobs]
            self._run = self._executor.encode(
                encoder_inputs[0].program, encoder_input_batch(encoder_inputs), seconds
            )
        try:
            next(self._run)
        except StopIteration as finished:
            self._deliver(finished.value.copy())

    def _deliver(self, rows: F32) -> None:
        jobs, awaited = self._jobs, self._awaited
        self._jobs, self._awaited, self._run = [], set(), None
        for job in jobs:
            count = len(job.encoder_input.out_rows)
            if job.owner in awaited:
                job.take(rows[:count])
            rows = rows[count:]

    def _next_jobs(self) -> list[_Job]:
        jobs: list[_Job] = []
        room = self._rows
        while self._queues:
            owner, queue = next(iter(self._queues.items()))
            encoder_input = queue[0].encoder_input
            is_alike = not jobs or encoder_input.program == jobs[0].encoder_input.program
            if jobs and not (is_alike and len(encoder_input.tokens) <= room):
                break
            jobs.append(queue.popleft())
            room -= len(encoder_input.tokens)
            self._queues.move_to_end(owner)
            if not queue:
                del self._queues[owner]
        return jobs


def encoder_input_batch(inputs: Sequence[EncoderInput]) -> Batch:
    """A batch without a cache, in which each input is one whole sequence."""

    def joined(parts: Iterable[Sequence[int]]) -> I32:
        return np.fromiter(chain.from_iterable(parts), np.int32)

    starts = [0, *accumulate(len(one.tokens) for one in inputs)]
    tokens = joined(one.tokens for one in inputs)
    features = [one.features() for one in inputs if one.features is not None]
    tokens[tokens < 0] = -1 - np.arange(sum(map(len, features)))
    pairs = zip(starts, inputs, strict=False)
    return Batch(
        tokens=tokens,
        positions=joined(one.positions or range(len(one.tokens)) for one in inputs),
        row_starts=indices(starts),
        past_lens=np.zeros(len(inputs), np.int32),
        block_tables=(),
        out_rows=indices([start + row for start, one in pairs for row in one.out_rows]),
        features=np.concatenate(features) if features else None,
        token_types=joined(one.token_types or [0] * len(one.tokens) for one in inputs),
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


class Encoding:
    """An `EncodeRequest` while the engine works on it."""

    def __init__(
        self,
        request: EncodeRequest,
        arrived: float,
        encoder: Encoder,
        finish: Callable[[Update], None],
    ) -> None:
        self.request_id = request.id
        self._request = request
        self._arrived = arrived
        self._finish = finish
        self._outputs: dict[int, F32] = {}
        for index, encoder_input in enumerate(request.encoder_inputs):
            encoder.add(self, encoder_input, partial(self._take, index))

    def _take(self, index: int, rows: F32) -> None:
        self._outputs[index] = rows
        request = self._request
        if len(self._outputs) < len(request.encoder_inputs):
            return
        outputs = [self._outputs[index] for index in range(len(request.encoder_inputs))]
        if not np.isfinite(np.concatenate(outputs)).all():
            problem = "The model produced NaN or infinite values. Its weights may be damaged."
            self._finish(Update(request.id, error=GenerationError(problem)))
            return
        tokens = sum(len(encoder_input.tokens) for encoder_input in request.encoder_inputs)
        stats = RequestStats(prompt_tokens=tokens, prefill_seconds=time.monotonic() - self._arrived)
        self._finish(Update(request.id, stats=stats, outputs=outputs))


class AttachedRows:
    """The encoder outputs of one prompt. Only those that the cache does not cover are computed."""

    def __init__(
        self, attachments: Sequence[Attachment], owner: object, last_barrier: int = NO_BARRIER
    ) -> None:
        """`last_barrier` is the position at which sequences wait once all outputs are there."""
        self._last_barrier = last_barrier
        self._attachments = attachments
        self._owner = owner
        self._asked: set[int] = set()
        self._rows: dict[int, F32] = {}

    def barrier(self, computed: int, encoder: Encoder) -> int:
        """Ask for what a sequence still needs, and return how far it can go meanwhile."""
        missing = [
            own for own in self._attachments if own.stop > computed and own.start not in self._rows
        ]
        for attachment in missing:
            if attachment.start not in self._asked:
                self._asked.add(attachment.start)
                encoder.add(
                    self._owner,
                    attachment.encoder_input,
                    partial(self._rows.__setitem__, attachment.start),
                )
        return max(computed, missing[0].start) if missing else self._last_barrier

    def between(self, start: int, end: int) -> Iterator[F32]:
        for own in self._attachments:
            if own.start < end and start < own.stop:
                yield self._rows[own.start][max(0, start - own.start) : end - own.start]
