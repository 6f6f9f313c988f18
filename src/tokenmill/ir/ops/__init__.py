"""What all operations share. Each operation has a module of its own in this package.

An operation declares its fields, its shapes, its weights, its state and how tensor parallelism
splits it. The tracer and the passes ask it through the methods of `Op`, so none of them lists the
operations. Its formula is in the reference back end.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, NamedTuple

from tokenmill.ir.splitting import Columns, Heads, WeightSlicer
from tokenmill.ir.state import StateGroup
from tokenmill.ir.weights import WeightSpecs

RowSet = Literal["tokens", "outputs"]
"""A value has a row for each token of the batch, or only for the batch's output rows."""
DType = Literal["f32", "i32"]
NUMPY_TYPES: Mapping[DType, str] = {"f32": "float32", "i32": "int32"}
Activation = Literal[
    "identity",
    "silu",
    "gelu",
    "gelu_tanh",
    "quick_gelu",
    "relu",
    "relu_squared",
    "tanh",
    "sigmoid",
    "exp",
    "softplus",
]


class ShapeError(ValueError):
    """An operation's inputs, weights and fields do not fit each other."""


class Shape(NamedTuple):
    rows: RowSet
    width: int
    dtype: DType = "f32"


@dataclass(frozen=True)
class Value:
    """A matrix: a range of columns in one result of an operation."""

    source: int
    """The number of that result in its program."""
    rows: RowSet
    width: int
    start: int = 0
    dtype: DType = "f32"

    @property
    def shape(self) -> Shape:
        return Shape(self.rows, self.width, self.dtype)

    def split(self, *widths: int) -> list["Value"]:
        """Return adjacent column ranges. They are views, and cost nothing to run."""
        if sum(widths) != self.width:
            raise ShapeError(f"{self.width} columns do not split into {widths}")
        parts = []
        start = self.start
        for width in widths:
            parts.append(Value(self.source, self.rows, width, start, self.dtype))
            start += width
        return parts


@dataclass(frozen=True)
class Slot:
    """Where an operation keeps its state: a state group of the plan, and a layer of that."""

    group: int
    layer: int


ColumnReads = list[tuple[Value, Columns]]
_NOT_TRACED = Value(-1, "tokens", 0)
_RESULT_FIELDS = ("out", "further_outs")


@dataclass(frozen=True)
class Op(ABC):
    """One step of a program. Its inputs are those of its fields that hold a `Value`."""

    title: ClassVar[str | None] = None
    """What a user knows it as, for the message of a back end that refuses it."""
    topic: ClassVar[str | None] = None
    """For a rare operation: the module of each back end that has it, and is imported on demand."""
    integer_inputs: ClassVar[tuple[str, ...]] = ()
    """The fields that take i32 values. All others take f32."""
    is_recomputed: ClassVar[bool] = False
    """Whether it is so cheap that each pipeline stage that needs its result should run it."""

    # The tracer fills these three.
    out: Value = field(default=_NOT_TRACED, kw_only=True)
    further_outs: tuple[Value, ...] = field(default=(), kw_only=True)
    slot: Slot | None = field(default=None, kw_only=True)

    @abstractmethod
    def shapes(self, weights: WeightSpecs) -> list[Shape]:
        """The shape of each result. Raises `ShapeError` if the fields do not fit each other."""

    def weight_names(self) -> Iterator[str | None]:
        """The weights that it reads. None stands for an optional one that it lacks."""
        yield from ()

    def products(self) -> Iterator[tuple[str, int]]:
        """Each matrix that a token is multiplied by, and by how many members if it is a stack."""
        yield from ()

    def state(self) -> StateGroup | None:
        """What it keeps between batches, as a group whose one layer is its own."""
        return None

    def options(self) -> Mapping[str, bool]:
        """Each feature that a back end may lack, and whether this operation uses it."""
        return {}

    def fused_with(self, previous: "Op") -> "Op | None":
        """One operation that does `previous` and then this, if there is one."""
        return None

    def may_end_stage(self) -> bool:
        """Whether a program may be cut after it. No back end may fuse it with what follows."""
        return False

    def columns_read(self, columns: Columns) -> ColumnReads | None:
        """For tensor parallelism: the columns of its inputs that give these columns of its result.

        It reads all of an input that is left out. None means that it cannot be split there.
        """
        return None

    def for_columns(self, columns: Columns, slicer: WeightSlicer) -> "Op":
        """The operation that makes only these columns. The caller then narrows its values."""
        return self

    def heads(self) -> Heads | None:
        """The heads of its result, if it can be split only between those."""
        return None

    def as_partial_sum(self, slicer: WeightSlicer) -> "Op | None":
        """This rank's term of its result, if it can split its work without its neighbours."""
        return None

    def named_inputs(self) -> dict[str, Value]:
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, Value) and name not in _RESULT_FIELDS
        }

    def inputs(self) -> Iterator[Value]:
        return iter(self.named_inputs().values())

    def outputs(self) -> tuple[Value, ...]:
        return (self.out, *self.further_outs)

    def with_values(self, values: Mapping[str, Value]) -> "Op":
        """A copy in which the named fields hold other values."""
        return replace(self, **values)  # type: ignore[arg-type]

    def require(self, condition: object, fault: str) -> None:
        if not condition:
            raise ShapeError(f"{type(self).__name__}: {fault}")

    def require_vector(self, weights: WeightSpecs, name: str | None, length: int) -> None:
        """None passes, since it stands for an optional weight."""
        if name is not None:
            fits = weights[name].columns is None and weights[name].rows == length
            self.require(fits, f"{name} must be a vector of {length} values")


@dataclass(frozen=True)
class Program:
    """Operations in the order in which they run."""

    ops: tuple[Op, ...]
    outputs: Mapping[str, Value]
    """The values that can be read after a run. The one named "result" comes first."""

    @property
    def result(self) -> Value:
        return self.outputs["result"]

    @property
    def taps(self) -> tuple[Value, ...]:
        """The outputs beside the result, such as the hidden states that a draft head reads."""
        return tuple(self.outputs.values())[1:]

    @property
    def next_source(self) -> int:
        """The first number that a pass may give to a new result."""
        return 1 + max(value.source for op in self.ops for value in op.outputs())

    def weight_names(self) -> set[str]:
        return {name for op in self.ops for name in op.weight_names() if name is not None}
