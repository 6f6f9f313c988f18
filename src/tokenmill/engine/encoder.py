"""Runs encoders beside the steps: for embeddings, for images, and for an encoder-decoder's source.

Inputs are batched without padding, and a batch runs in slices of time.
"""

import math
import sys
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.backend import Executor, InterruptibleExecutor
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import GenerationError
from tokenmill.contracts.pictures import KEPT_PICTURE_BYTES
from tokenmill.contracts.prompt import EncoderInput, Prompt
from tokenmill.contracts.request import EncodeRequest, RequestStats, Update
from tokenmill.engine.counters import Counters, observe
from tokenmill.engine.picture_inputs import AxisPositions
from tokenmill.ir.arrays import F32, I32, indices
from tokenmill.system.bounded_cache import BoundedCache

NO_BARRIER = sys.maxsize
# A request with up to so many tokens is short.
_SHORT_ROWS = 512
# After this many batches in a row have overtaken older work, the older work runs.
_MOST_PASSES = 7
# The length of a time slice while no sequence decodes. Pausing is free, so slices are short.
_SLICE_SECONDS = 0.05
# The features of more rows may take longer than a slice, so another thread computes them.
_MOST_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class _Job:
    owner: object
    encoder_input: EncoderInput
    take: Callable[[F32], None]


class _Rank(NamedTuple):
    """The lowest goes first."""

    priority: int
    is_long: bool


@dataclass
class _Queue:
    """The inputs of one request that have not begun."""

    priority: int
    jobs: deque[_Job] = field(default_factory=deque)
    rows: int = 0
    """Includes the inputs that have begun, so that a request's rank does not change meanwhile."""

    @property
    def rank(self) -> _Rank:
        return _Rank(self.priority, self.rows > _SHORT_ROWS)


@dataclass
class _Run:
    """A batch that has begun."""

    rank: _Rank
    jobs: list[_Job]
    slices: Generator[None, None, F32]
    awaited: set[object]
    """The owners that still want their rows."""
    restore: Callable[[], None] = lambda: None
    """Lets the run that this one has interrupted go on."""


class EncoderLoad(NamedTuple):
    """The inputs of `EncodeRequest`s. Those of a generation are counted by its sequences."""

    running: int
    waiting: int
    queued_tokens: int


class Encoder:
    """Batches inputs by priority, short requests first, and otherwise round-robin by request.

    If the executor is interruptible, a short batch may run between slices of a lower-ranked one.
    """

    def __init__(self, executor: Executor, rows: int) -> None:
        self._executor = executor
        self._interruptible = executor if isinstance(executor, InterruptibleExecutor) else None
        self._rows = rows
        # The request that was served longest ago is the first.
        self._queues: OrderedDict[object, _Queue] = OrderedDict()
        # A stack: the last run is active, and has interrupted the one before it.
        self._runs: list[_Run] = []
        self._passes = 0
        self.picture_rows: BoundedCache[F32] = BoundedCache(KEPT_PICTURE_BYTES)
        """Recent outputs of the tower. They serve where the prefix cache ends before a picture."""

    @property
    def has_work(self) -> bool:
        return bool(self._queues or self._runs)

    @property
    def owners_at_work(self) -> list[object]:
        return list(self._runs[-1].awaited) if self._runs else []

    def load(self) -> EncoderLoad:
        """Any thread may call this, so each collection is copied before it is read."""
        begun = [job for run in list(self._runs) for job in run.jobs]
        queued = [job for queue in list(self._queues.values()) for job in list(queue.jobs)]
        running = sum(isinstance(job.owner, Encoding) for job in begun)
        waiting = [job.encoder_input for job in queued if isinstance(job.owner, Encoding)]
        return EncoderLoad(running, len(waiting), sum(len(one.tokens) for one in waiting))

    def add(
        self, owner: object, priority: int, encoder_input: EncoderInput, take: Callable[[F32], None]
    ) -> None:
        queue = self._queues.setdefault(owner, _Queue(priority))
        queue.jobs.append(_Job(owner, encoder_input, take))
        queue.rows += len(encoder_input.tokens)

    def cancel(self, owner: object) -> None:
        self._queues.pop(owner, None)
        for run in self._runs:
            run.awaited.discard(owner)
        self._drop_unwanted_runs()

    def advance(self, seconds: Callable[[int], float] | None) -> None:
        """Run one slice. Beside steps, `seconds` gives its length for a priority."""
        if not self._runs:
            self._start(self._next_rank(), self._rows, seconds)
        elif (rank := self._interrupting_rank()) is not None:
            self._start(rank, min(self._rows, _SHORT_ROWS), seconds)
        try:
            next(self._runs[-1].slices)
        except StopIteration as finished:
            self._deliver(finished.value)

    def _next_rank(self) -> _Rank:
        ranks = [queue.rank for queue in self._queues.values()]
        return min(ranks) if self._may_pass(min(ranks) < ranks[0]) else ranks[0]

    def _interrupting_rank(self) -> _Rank | None:
        if self._interruptible is None or len(self._runs) > 1:
            return None
        ranks = (queue.rank for queue in self._queues.values() if _fits(queue, _SHORT_ROWS))
        rank = min(ranks, default=self._runs[0].rank)
        return rank if self._may_pass(rank < self._runs[0].rank) else None

    def _may_pass(self, wants_to: bool) -> bool:
        self._passes = self._passes + 1 if wants_to and self._passes < _MOST_PASSES else 0
        return self._passes > 0

    def _start(self, rank: _Rank, rows: int, seconds: Callable[[int], float] | None) -> None:
        jobs = self._take_jobs(rank, rows)
        program = jobs[0].encoder_input.program
        inputs = [job.encoder_input for job in jobs]
        slice_seconds = _SLICE_SECONDS if seconds is None else seconds(rank.priority)
        run = _Run(rank, jobs, self._slices(inputs, slice_seconds), {job.owner for job in jobs})
        if self._runs and self._interruptible is not None:
            run.restore = self._interruptible.interrupt(program, _rows_of(inputs))
        self._runs.append(run)

    def _slices(self, inputs: list[EncoderInput], seconds: float) -> Generator[None, None, F32]:
        if inputs[0].features is None or _rows_of(inputs) <= _MOST_ROWS_AT_ONCE:
            batch = encoder_input_batch(inputs)
        else:
            thread = ThreadPoolExecutor(1, "tokenmill-features")
            future = thread.submit(encoder_input_batch, inputs)
            thread.shutdown(wait=False)
            while not wait([future], seconds).done:
                yield
            batch = future.result()
        return (yield from self._executor.encode(inputs[0].program, batch, seconds))

    def _deliver(self, rows: F32) -> None:
        run = self._runs[-1]
        awaited, run.awaited = run.awaited, set()
        ends = list(accumulate(len(job.encoder_input.out_rows) for job in run.jobs))
        # The rows are the executor's until the next run, and each job keeps its own apart.
        copies = [own.copy() for own in np.split(rows, ends)[:-1]]
        self._drop_unwanted_runs()
        for job, own in zip(run.jobs, copies, strict=True):
            if job.owner in awaited:
                job.take(own)

    def _drop_unwanted_runs(self) -> None:
        while self._runs and not self._runs[-1].awaited:
            self._runs.pop().restore()

    def _take_jobs(self, rank: _Rank, rows: int) -> list[_Job]:
        """One input from each request of this rank in turn, until the next does not fit."""
        owners = deque(
            owner
            for owner, queue in self._queues.items()
            if queue.rank == rank and (not self._runs or _fits(queue, rows))
        )
        jobs: list[_Job] = []
        while owners:
            queue = self._queues[owner := owners.popleft()]
            encoder_input = queue.jobs[0].encoder_input
            is_alike = not jobs or encoder_input.program == jobs[0].encoder_input.program
            if jobs and not (is_alike and _fits(queue, rows)):
                break
            jobs.append(queue.jobs.popleft())
            rows -= len(encoder_input.tokens)
            if queue.jobs:
                self._queues.move_to_end(owner)
                owners.append(owner)
            else:
                del self._queues[owner]
        return jobs


def _rows_of(inputs: Sequence[EncoderInput]) -> int:
    return sum(len(one.tokens) for one in inputs)


def _fits(queue: _Queue, rows: int) -> bool:
    return len(queue.jobs[0].encoder_input.tokens) <= rows


def encoder_input_batch(inputs: Sequence[EncoderInput]) -> Batch:
    """A batch without a cache, in which each input is one whole sequence."""

    def joined(parts: Iterable[Sequence[int]]) -> I32:
        return np.fromiter(chain.from_iterable(parts), np.int32)

    def named(name: str) -> NDArray[Any]:
        return np.concatenate([one.inputs[name] for one in inputs])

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
        features=np.concatenate(features) if len(features) > 1 else next(iter(features), None),
        token_types=joined(one.token_types or [0] * len(one.tokens) for one in inputs),
        inputs={name: named(name) for name in inputs[0].inputs},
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
        counters: Counters,
        finish: Callable[[Update], None],
    ) -> None:
        self.request_id = request.id
        self._request = request
        self._arrived = arrived
        self._counters = counters
        self._finish = finish
        self._outputs: dict[int, F32] = {}
        for index, encoder_input in enumerate(request.encoder_inputs):
            encoder.add(self, request.priority, encoder_input, partial(self._take, index))

    def _take(self, index: int, rows: F32) -> None:
        self._outputs[index] = rows
        request = self._request
        self._counters.prefill_tokens += len(request.encoder_inputs[index].tokens)
        if len(self._outputs) < len(request.encoder_inputs):
            return
        outputs = [self._outputs[index] for index in range(len(request.encoder_inputs))]
        if not np.isfinite(np.concatenate(outputs)).all():
            problem = "The model produced NaN or infinite values. Its weights may be damaged."
            self._finish(Update(request.id, error=GenerationError(problem)))
            return
        tokens = sum(len(encoder_input.tokens) for encoder_input in request.encoder_inputs)
        stats = RequestStats(prompt_tokens=tokens, prefill_seconds=time.monotonic() - self._arrived)
        observe(self._counters.to_first_token, request.waited + stats.total_seconds)
        self._counters.count_request(stats, request.waited)
        self._finish(Update(request.id, stats=stats, outputs=outputs))


class AttachedRows:
    """The encoder outputs of one prompt. Only those that the cache does not cover are computed."""

    def __init__(
        self,
        prompt: Prompt,
        root: bytes,
        owner: object,
        priority: int,
        last_barrier: int = NO_BARRIER,
    ) -> None:
        """`last_barrier` is the position at which sequences wait once all outputs are there.

        Prompts share a picture's rows if they have one `root` of the prefix cache.
        """
        attachments = prompt.attachments
        self._last_barrier = last_barrier
        self._attachments = attachments
        self._owner = owner
        self._priority = priority
        has_axes = any(own.grid for own in attachments)
        self.axis_positions = AxisPositions(attachments) if has_axes else None
        self.deepstack_width = max(
            (own.encoder_input.deepstack_width for own in attachments), default=0
        )
        # Both go by the id of an encoder input, which several attachments may share.
        self._asked: set[int] = set()
        self._rows: dict[int, F32] = {}
        # Placeholder tokens derive from the tile's digest, so the first one identifies the tile.
        self._picture_keys = {
            id(own.encoder_input): (root, prompt.tokens[own.start])
            for own in reversed(attachments)
            if own.encoder_input.program == "vision"
        }

    def barrier(self, computed: int, encoder: Encoder) -> int:
        """Ask for what a sequence still needs, and return how far it can go meanwhile."""
        needed = [own for own in self._attachments if own.stop > computed]
        for attachment in needed:
            if id(attachment.encoder_input) not in self._asked:
                self._ask(attachment.encoder_input, encoder)
        missing = [own for own in needed if id(own.encoder_input) not in self._rows]
        return max(computed, missing[0].start) if missing else self._last_barrier

    def _ask(self, encoder_input: EncoderInput, encoder: Encoder) -> None:
        key, kept = self._picture_keys.get(id(encoder_input)), encoder.picture_rows

        def take(rows: F32) -> None:
            self._rows[id(encoder_input)] = rows
            if key is not None:
                kept.put(key, rows, rows.nbytes)

        self._asked.add(id(encoder_input))
        if (found := kept.get(key)) is None:
            encoder.add(self._owner, self._priority, encoder_input, take)
        else:
            take(found)

    def between(self, start: int, end: int) -> Iterator[F32]:
        for own in self._attachments:
            if own.start < end and start < own.stop:
                first = own.start - (own.rows.start if own.rows else 0)
                rows = self._rows[id(own.encoder_input)]
                yield rows[max(start, own.start) - first : min(end, own.stop) - first]
