"""What each format's loader makes of its arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from tokenmill.contracts.batch import F32, I32
from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.naming import Naming
from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.quant.formats import FLOATS, Format, Matrix, numpy_type, stack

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

    def split(self, counts: Sequence[int]) -> list["Tensor"]:
        return [
            self.section(end - rows, rows)
            for end, rows in zip(accumulate(counts), counts, strict=True)
        ]

    def picked(self, rows: Sequence[int]) -> "Tensor":
        def read(start: int, stop: int) -> Matrix:
            wanted = np.array(rows[start:stop])
            runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
            return stack([self.read(int(run[0]), int(run[-1]) + 1) for run in runs])

        return replace(self, rows=len(rows), read=read)

    def changed(self, change: Callable[[F32], F32], format: Format) -> "Tensor":
        """Each row's values are changed, and become floats."""

        def read(start: int, stop: int) -> Matrix:
            values = change(self.read(start, stop).dequantize())
            return Matrix(format, values.astype(numpy_type(format.codes)))

        return replace(self, format=format, read=read)

    def with_unit_rows(self) -> "Tensor":
        def normalize(rows: F32) -> F32:
            unit: F32 = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
            return unit

        return self.changed(normalize, FLOATS["f32" if self.format.codes == "f32" else "f16"])

    def checked_against(self, copy: "Tensor") -> "Tensor":
        def read(start: int, stop: int) -> Matrix:
            matrix, copied = self.read(start, stop), copy.read(start, stop)
            if matrix.dequantize().tobytes() != copied.dequantize().tobytes():
                raise ModelLoadError(
                    f"{copy.origin} is tied to {self.origin.name}, but their values differ. "
                    'Set "tie_word_embeddings" to false to use both.'
                )
            return matrix

        return replace(self, read=read)


def shape_of(rows: int, columns: int | None) -> Shape:
    return (rows,) if columns is None else (rows, columns)


def float_tensor(array: StoredArray, is_transposed: bool = False) -> Tensor:
    format = FLOATS[array.dtype]

    def read(start: int, stop: int) -> Matrix:
        rows = slice(start, stop)
        values = array.read((slice(None), rows)).T if is_transposed else array.read(rows)
        return Matrix(format, np.ascontiguousarray(values).reshape(stop - start, -1))

    return Tensor(array, array.shape[is_transposed], format, read)


class TensorStore(ABC):
    """A model's tensors, under the names that its plan gives them."""

    def __init__(self, arrays: ArrayCatalog, settings: object = None) -> None:
        self.arrays = arrays
        self.settings = settings
        """Whatever decides the values, apart from the files that hold the arrays."""
        self.naming = Naming()

    def adopt(self, naming: Naming) -> None:
        """Called before any tensor is looked for."""
        self.naming = naming

    def has(self, name: str) -> bool:
        return name in self.arrays

    def find(self, segments: Mapping[str, int], columns: int | None) -> list[Tensor]:
        """The tensors of a fused weight, each with its number of rows."""
        return [self.tensor(name, shape_of(rows, columns)) for name, rows in segments.items()]

    @abstractmethod
    def tensor(self, name: str, shape: Shape) -> Tensor: ...

    def finish(self) -> None:
        """Called when all that the model needs is found, to pass over harmless leftovers."""
        return
