"""Makes the stages of a pipeline look like one back end, with several steps in flight."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import accumulate, count

import numpy as np

from tokenmill.config.stall_timeout import stall_seconds
from tokenmill.contracts.backend import (
    Backend,
    Capacity,
    Footprint,
    NativeExecutor,
    StageFootprint,
    StepResult,
    WeightSource,
)
from tokenmill.contracts.batch import Batch
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.contracts.sampling import SCORED_TOKEN, Records, SamplingMetadata
from tokenmill.ir.arrays import F32
from tokenmill.ir.plan import ModelPlan
from tokenmill.parallel.identity import identity_of
from tokenmill.parallel.leader import ShardedBackend
from tokenmill.parallel.link import RankError
from tokenmill.parallel.messages import Arrays, Message, send_message
from tokenmill.parallel.partition import partition
from tokenmill.parallel.pipeline import Pipeline
from tokenmill.parallel.stage import TAP_PREFIX, Stage, step_message
from tokenmill.parallel.stages import Span, stage_capacity, stage_of


class PipelineBackend:
    """A back end over all stages, for the one plan that it has cut. Sizes are the leader's."""

    is_software = False

    def __init__(
        self,
        pipeline: Pipeline,
        plan: ModelPlan,
        weights: WeightSource,
        capacity: Capacity,
        share: float,
        own_room: Callable[[int], int],
    ) -> None:
        """The cuts leave room for `capacity` where they can. Stages may use a `share` of their
        memory, and `own_room` gives the bytes that the first may use of those that it has."""
        self._pipeline = pipeline
        local = self._stage_backend()
        try:
            self._available, self._usable = pipeline.memories(share)
        except RankError as error:
            raise ModelLoadError(str(error)) from None
        memories = [own_room(self._available), *self._usable]
        if pipeline.shares_memory:
            memories = [np.iinfo(np.int64).max] * pipeline.stages
        self.spans = partition(local, plan, weights, capacity, memories)
        self.description = f"{pipeline.stages} stages of {local.description}"
        self.kernels = local.kernels
        self.arithmetic = local.arithmetic
        """It covers the other stages once they are loaded."""
        self.has_own_memory = local.has_own_memory

    def available_memory(self) -> int:
        return self._available

    def refusal(self, plan: ModelPlan) -> str | None:
        return self._pipeline.local.refusal(plan)

    def footprint(self, plan: ModelPlan, weights: WeightSource, capacity: Capacity) -> Footprint:
        first, *others = (
            self._stage_backend().footprint(
                stage_of(plan, span), weights, stage_capacity(plan, span, capacity)
            )
            for span in self.spans
        )
        if self._pipeline.shares_memory:
            return _sum([first, *others])
        remote = zip(count(1), others, self._usable, strict=False)
        return replace(
            first, stages=tuple(StageFootprint(f"Stage {n}", own, room) for n, own, room in remote)
        )

    def load(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity, peers: object = None
    ) -> NativeExecutor:
        pipeline, span = self._pipeline, self.spans[0]
        try:
            pipeline.start(self.spans, capacity, identity_of(plan, weights))
            first = Stage(0, self._stage_backend(span), plan, weights, span, capacity)
            reports = pipeline.reports("loaded")
        except RankError as error:
            raise ModelLoadError(str(error)) from None
        others = [report["arithmetic"] for report in reports]
        self.arithmetic = repr((self.spans, self.arithmetic, others))
        page_sizes = [first.page_sizes, *(report["page_sizes"] for report in reports)]
        return _PipelineExecutor(
            pipeline, first, page_sizes, list(plan.programs["main"].outputs)[1:]
        )

    def _stage_backend(self, span: Span | None = None) -> Backend:
        ranks = self._pipeline.first_stage
        return self._pipeline.local if ranks is None else ShardedBackend(ranks, "target", span)


def _sum(footprints: Sequence[Footprint]) -> Footprint:
    pages = zip(*(one.pages for one in footprints), strict=True)
    return Footprint(
        weights=sum(one.weights for one in footprints),
        buffers=sum(one.buffers for one in footprints),
        pages=tuple(map(sum, pages)),
    )


class _PipelineExecutor:
    def __init__(
        self,
        pipeline: Pipeline,
        first: Stage,
        page_sizes: Sequence[Sequence[int]],
        taps: Sequence[str],
    ) -> None:
        """`page_sizes` are bytes by [stage, state group], and `taps` the names of the taps."""
        self.depth = pipeline.stages
        self.chains_steps = False
        self._pipeline = pipeline
        self._first = first
        self._page_sizes = page_sizes
        self._taps = taps
        self._keys = count()
        self._stall_seconds = stall_seconds()
        self._collected: Arrays = {}

    def submit(self, batch: Batch, sampling: Future[SamplingMetadata]) -> Callable[[], StepResult]:
        return self._start(batch, sampling.result())

    def _start(self, batch: Batch, sampling: SamplingMetadata) -> Callable[[], StepResult]:
        key = next(self._keys)
        self._send(step_message(key, batch, sampling))

        def collect() -> StepResult:
            answer = self._answer(key)
            self._collected = answer.arrays
            return StepResult(answer.arrays["samples"].view(SCORED_TOKEN), answer.header["seconds"])

        return collect

    def step(self, batch: Batch, sampling: SamplingMetadata) -> Records:
        return self._start(batch, sampling)().records

    def forward(self, batch: Batch) -> F32:
        key = next(self._keys)
        self._send(step_message(key, batch, None))
        self._collected = self._answer(key).arrays
        return self._collected["logits"]

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        return self._first.executor.encode(program, batch, seconds)

    def tapped(self, batch: Batch) -> F32:
        return np.hstack([self._collected[TAP_PREFIX + name] for name in self._taps])

    def export_page(self, group: int, page: int) -> memoryview:
        key = next(self._keys)
        self._send(Message({"do": "export", "id": key, "group": group, "page": page}))
        return memoryview(b"".join(piece.data for piece in self._answer(key).arrays.values()))

    def import_page(self, group: int, page: int, data: memoryview) -> None:
        *ends, _ = accumulate(sizes[group] for sizes in self._page_sizes)
        pieces = np.split(np.frombuffer(data, np.uint8), ends)
        arrays = {f"page {stage}": piece for stage, piece in enumerate(pieces)}
        self._send(Message({"do": "import", "group": group, "page": page}, arrays))

    def _send(self, message: Message) -> None:
        passed = self._first.handle(message)
        assert passed is not None
        send_message(self._pipeline.links[0], passed)

    def _answer(self, key: int) -> Message:
        return self._pipeline.inbox.take(key, self._stall_seconds)
