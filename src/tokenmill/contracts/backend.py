"""What the engine needs from a back end, and what a back end needs from a loader."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from tokenmill.contracts.batch import Batch
from tokenmill.contracts.sampling import Records, SamplingMetadata
from tokenmill.ir.arrays import F32, I32
from tokenmill.ir.ops import Program
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.ops.output_rows import OutputRows
from tokenmill.ir.plan import ModelPlan
from tokenmill.native import _native
from tokenmill.quant.encoding import EncodedRows
from tokenmill.quant.formats import Format, Matrix

SLAB_ROW_MULTIPLE = 32


@dataclass(frozen=True)
class WeightPart:
    """Consecutive rows of a matrix that have one format and one order of columns."""

    rows: int
    format: Format
    slabs: Callable[[], Iterator[Matrix]] = field(repr=False)
    """The rows, top to bottom. All slabs but the last have a multiple of 32."""
    order: I32 | None = field(default=None, repr=False)
    """The input that each column multiplies, if they are not in order."""
    section: Callable[[int, int], Iterator[Matrix]] | None = field(default=None, repr=False)
    """Reads only the rows from a start up to a stop, if the source can, on any thread."""
    encoded: EncodedRows | None = field(default=None, repr=False)
    """The same rows as their file has them, unchecked. It comes only with `section`."""


class WeightSource(Protocol):
    """A checkpoint's weights, under the names that a plan gives them."""

    description: str

    def digest(self) -> str | None:
        """Changes whenever the values do. None if they are not to be cached."""

    def vector(self, name: str) -> F32: ...

    def parts(self, name: str) -> Sequence[WeightPart]: ...


@dataclass(frozen=True)
class Capacity:
    """The most that an executor will be asked to hold."""

    rows: int
    out_rows: int
    pages: tuple[int, ...]
    """The number of pages of each state group."""
    input_rows: int = 0
    """The most rows in a batch of whole inputs, for the programs that take those."""
    resident_experts: int | None = None
    """The bytes of `Footprint.experts` that stay in memory, if the others are to be paged."""

    def rows_of(self, name: str, program: Program) -> tuple[int, int]:
        """The most rows and output rows. In a whole input, no two output rows share a row."""
        if name in ("main", "source"):
            return self.rows, self.out_rows
        span = min((op.span for op in program.ops if isinstance(op, OutputRows)), default=1)
        return self.input_rows, max(1, self.input_rows // span)


@dataclass(frozen=True)
class Footprint:
    """The memory that a loaded model takes, in bytes."""

    weights: int
    buffers: int
    pages: tuple[int, ...]
    """The size of one page of each state group."""
    most_inferred_state: float = math.inf
    """A bound on an inferred cache, for a device that does not report its free memory."""
    stages: tuple["StageFootprint", ...] = ()
    """Pipeline stages that do not share the leader's memory. They are not counted above."""
    experts: int = 0
    """The part of `weights` that the back end can leave on disk, and read when it is used."""
    fewest_experts: int = 0
    """The part of `experts` that must fit the memory at once."""
    on_disk: int = 0
    """The part of `experts` that is left there. `weights` then no longer counts it."""
    shared: int = 0
    """The part of `weights` that another engine already holds in memory, and will share."""
    host: "Footprint | None" = None
    """The CPU's part of a model that is too large for its GPU. It is not counted above."""

    @property
    def all_weights(self) -> int:
        on_host = 0 if self.host is None else self.host.all_weights
        in_stages = sum(one.footprint.weights for one in self.stages)
        return self.weights + self.on_disk + on_host + in_stages

    @property
    def of_cpu(self) -> "Footprint":
        """The part whose experts may be paged."""
        return self.host or self

    @property
    def resident_experts(self) -> int | None:
        """For `Capacity`."""
        return self.experts - self.on_disk if self.on_disk else None

    def of_state(self, pages: Sequence[int]) -> int:
        return sum(size * count for size, count in zip(self.pages, pages, strict=True))

    def total(self, pages: Sequence[int]) -> int:
        return self.weights + self.buffers + self.of_state(pages)


class StageFootprint(NamedTuple):
    name: str
    footprint: Footprint
    available: int


class Executor(Protocol):
    """A loaded model with its cache. One thread uses it at a time."""

    def forward(self, batch: Batch) -> F32:
        """Run the batch and return its output rows' logits, valid until the next call."""

    def step(self, batch: Batch, sampling: SamplingMetadata) -> Records:
        """Run the batch and sample its output rows; see `SamplingMetadata.empty_result`."""

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        """Run another program, pausing about every so many seconds. Steps may run meanwhile."""


class NativeExecutor(Executor, Protocol):
    """An executor of the plan's own programs, which can show hidden states and move pages."""

    def tapped(self, batch: Batch) -> F32:
        """A copy of the taps of "main", side by side, for the batch that it has just run."""

    def export_page(self, group: int, page: int) -> memoryview:
        """A copy of the page's bytes."""

    def import_page(self, group: int, page: int, data: memoryview) -> None: ...


@runtime_checkable
class InterruptibleExecutor(Protocol):
    def interrupt(self, program: str, rows: int) -> Callable[[], None]:
        """Let a batch of so many rows run while an `encode` is paused.

        That one may go on once the returned function has been called.
        """


class StepResult(NamedTuple):
    records: Records
    seconds: float
    """Spent computing, without the waits behind other steps."""


@runtime_checkable
class AsyncExecutor(Protocol):
    """An executor on which several steps may be in flight.

    Forward passes, exports and imports take effect in the order of the calls. So a page that the
    scheduler frees may go to the very next step, although an earlier one still uses it.
    """

    depth: int
    """How many steps over different sequences keep it busy, such as a pipeline's stages."""
    chains_steps: bool
    """Whether it takes `Batch.token_sources`, so that a sequence can be in two steps at once."""

    def submit(self, batch: Batch, sampling: Future[SamplingMetadata]) -> Callable[[], StepResult]:
        """Start a step, and return the function that collects it. `tapped` then is of that step.

        A grammar's mask and the penalties depend on a chained row's token. So a batch with such
        rows gets its `sampling` after the step before is collected, and always before the next
        submit. Exports must not wait for it. Any other batch has its `sampling` at once.
        """


class Peers(Protocol):
    """The ranks over which a model is split, as one of them sees them."""

    rank: int
    size: int
    host: str
    """The address at which the others reach this one."""
    share_host: bool

    def announce(self, value: Any) -> Any:
        """Every rank gets rank 0's value, which must be JSON."""

    def communicator(self) -> _native.Communicator:
        """The CPU's all-reduce and all-gather use it. All ranks must ask at the same point."""

    def on_close(self, action: Callable[[], None]) -> None:
        """Register an action, which any thread may call once when the ranks disconnect."""


class Backend(Protocol):
    @property
    def description(self) -> str:
        """The device as the start-up message shows it."""

    @property
    def kernels(self) -> str:
        """Names the kernels, which must be the same on all ranks."""

    @property
    def arithmetic(self) -> str:
        """Back ends for which this is equal fill a page with the same bytes."""

    @property
    def has_own_memory(self) -> bool:
        """Whether models lie in a device's memory, and not in the host's."""

    @property
    def is_software(self) -> bool:
        """Whether the device is a GPU that is emulated on the CPU."""

    def available_memory(self) -> int: ...

    def refusal(self, plan: ModelPlan) -> str | None:
        """Names what the plan needs and this back end lacks, or None if it can run the plan."""

    def footprint(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity
    ) -> Footprint: ...

    def load(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity, peers: Peers | None = None
    ) -> NativeExecutor:
        """A plan with an all-reduce or an all-gather needs `peers`."""


@runtime_checkable
class ChunkingBackend(Protocol):
    chunk_tokens: int | None
    """The prompt tokens that it takes to keep the device busy, if the usual chunk is too few."""


def chunk_tokens_of(backend: Backend) -> int | None:
    return backend.chunk_tokens if isinstance(backend, ChunkingBackend) else None


RunExperts = Callable[[MoE, F32, I32, F32], F32]
"""Computes a mixture from x, expert ids and their weights. The result lasts until the next call."""


@runtime_checkable
class HostExpertsBackend(Protocol):
    """A back end that can leave some mixtures of experts to the CPU."""

    def load_with_host_experts(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity, run_experts: RunExperts
    ) -> NativeExecutor:
        """`run_experts` gets those whose weights `plan.weights` lacks."""


@runtime_checkable
class LendingBackend(Protocol):
    """A back end on which a draft head can read its target's weights, without a copy of them."""

    def load_beside(
        self, lender: NativeExecutor, plan: ModelPlan, weights: WeightSource, capacity: Capacity
    ) -> NativeExecutor:
        """The weights that the programs read and `plan.weights` lacks are those of `lender`."""
