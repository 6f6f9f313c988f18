"""What the engine needs from a back end, and what a back end needs from a loader."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tokenmill.contracts.batch import F32, I32, Batch
from tokenmill.contracts.sampling import Records, SampleRows
from tokenmill.ir.plan import ModelPlan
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
    pages: int


@dataclass(frozen=True)
class Footprint:
    """Bytes of memory."""

    weights: int
    buffers: int
    page: int


class Executor(Protocol):
    """A loaded model with its cache. One thread uses it at a time."""

    def forward(self, batch: Batch) -> F32:
        """Run the batch and return its output rows' logits, valid until the next call."""

    def step(self, batch: Batch, how: SampleRows) -> Records:
        """Run the batch and sample its output rows; see `SampleRows.empty_result`."""


class Backend(Protocol):
    @property
    def description(self) -> str:
        """The device as the start-up message shows it."""

    def available_memory(self) -> int: ...

    def footprint(
        self, plan: ModelPlan, weights: WeightSource, rows: int, out_rows: int
    ) -> Footprint: ...

    def load(self, plan: ModelPlan, weights: WeightSource, capacity: Capacity) -> Executor: ...
