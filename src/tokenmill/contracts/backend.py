"""What the engine needs from a back end, and what a back end needs from a loader."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from tokenmill.contracts.batch import F32, I32, Batch
from tokenmill.contracts.sampling import Records, SampleRows
from tokenmill.ir.plan import ModelPlan
from tokenmill.native import _native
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
    """Reads only the rows from a start up to a stop, if the source can."""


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
    """Of each state group."""
    input_rows: int = 0
    """The most rows in a batch of whole inputs, for the programs that take those."""

    def rows_of(self, program: str) -> tuple[int, int]:
        """The most rows and output rows."""
        if program in ("main", "source"):
            return self.rows, self.out_rows
        return self.input_rows, self.input_rows


@dataclass(frozen=True)
class Footprint:
    """Bytes of memory."""

    weights: int
    buffers: int
    pages: tuple[int, ...]
    """Of one page of each state group."""
    most_inferred_state: float = math.inf
    """Where the available memory says nothing of what the device can hold."""
    stages: tuple["StageFootprint", ...] = ()
    """Pipeline stages that do not share the leader's memory. They are not counted above."""

    @property
    def all_weights(self) -> int:
        return self.weights + sum(stage.footprint.weights for stage in self.stages)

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

    def step(self, batch: Batch, how: SampleRows) -> Records:
        """Run the batch and sample its output rows; see `SampleRows.empty_result`."""

    def encode(self, program: str, batch: Batch, seconds: float) -> Generator[None, None, F32]:
        """Run another program, pausing about every so many seconds. Steps may run meanwhile."""


class NativeExecutor(Executor, Protocol):
    """One that runs the plan's own programs, and so can show what lies inside."""

    def tapped(self, batch: Batch) -> F32:
        """A copy of the taps of "main", side by side, for the batch that it has just run."""

    def export_page(self, group: int, page: int) -> memoryview:
        """A copy of the page's bytes."""

    def import_page(self, group: int, page: int, data: memoryview) -> None: ...


class StepResult(NamedTuple):
    records: Records
    seconds: float
    """Spent computing, without the waits behind other steps."""


@runtime_checkable
class PipelinedExecutor(Protocol):
    """An executor on which several steps may be in flight. They, and any page's export or import,
    take effect in the order of the calls."""

    depth: int
    """How many steps keep it busy."""

    def submit(self, batch: Batch, how: SampleRows) -> Callable[[], StepResult]:
        """Starts a step. The function waits for it, and `tapped` then speaks of that step."""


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
        """For the CPU's exchanges. All ranks must ask for it at the same point."""

    def on_close(self, action: Callable[[], None]) -> None:
        """Any thread may call it, once, when the ranks part."""


class Backend(Protocol):
    @property
    def description(self) -> str:
        """The device as the start-up message shows it."""

    @property
    def kernels(self) -> str:
        """Must be equal on all ranks."""

    @property
    def arithmetic(self) -> str:
        """Back ends for which this is equal fill a page with the same bytes."""

    @property
    def has_own_memory(self) -> bool:
        """Whether models lie outside the host's."""

    @property
    def is_software(self) -> bool:
        """Whether it only stands in for a GPU."""

    def available_memory(self) -> int: ...

    def refusal(self, plan: ModelPlan) -> str | None:
        """What the plan has that it cannot run."""

    def footprint(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity
    ) -> Footprint: ...

    def load(
        self, plan: ModelPlan, weights: WeightSource, capacity: Capacity, peers: Peers | None = None
    ) -> NativeExecutor:
        """A plan with exchanges needs `peers`."""
