"""What each format's loader makes of its arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from tokenmill.contracts.batch import I32
from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.quant.formats import FLOATS, Format, Matrix

Shape = tuple[int] | tuple[int, int]


@dataclass(frozen=True)
class Tensor:
    """A matrix, or a vector as one column."""

    origin: StoredArray
    rows: int
    format: Format
    read: Callable[[int, int], Matrix]
    """The rows from a start up to a stop."""
    order: I32 | None = None
    """The input that each column multiplies, if they are not in order."""

    def section(self, first: int, rows: int) -> "Tensor":
        return replace(
            self, rows=rows, read=lambda start, stop: self.read(first + start, first + stop)
        )


def shape_of(rows: int, columns: int | None) -> Shape:
    return (rows,) if columns is None else (rows, columns)


def float_tensor(arrays: ArrayCatalog, name: str, shape: Shape) -> Tensor:
    array = arrays.take(name, FLOATS, shape)
    format = FLOATS[array.dtype]

    def read(start: int, stop: int) -> Matrix:
        return Matrix(format, array.read(slice(start, stop)).reshape(stop - start, -1))

    return Tensor(array, shape[0], format, read)


class TensorStore(ABC):
    """A model's tensors, under the names that transformers gives them."""

    def __init__(self, arrays: ArrayCatalog, settings: object = None) -> None:
        self.arrays = arrays
        self.settings = settings
        """Whatever decides the values, apart from the files that hold the arrays."""

    def find(self, segments: Mapping[str, int], columns: int | None) -> list[Tensor]:
        """The tensors of a fused weight, each with its number of rows."""
        return [self.tensor(name, shape_of(rows, columns)) for name, rows in segments.items()]

    @abstractmethod
    def tensor(self, name: str, shape: Shape) -> Tensor: ...

    def finish(self) -> None:
        """Called when all that the model needs is found, to pass over harmless leftovers."""
        return
