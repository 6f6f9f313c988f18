"""Tensors that are read lazily by rows, and the store in which each format's loader finds them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.ir.arrays import F32, I32
from tokenmill.ir.naming import Naming
from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.quant.bits import Bytes
from tokenmill.quant.encoding import EncodedRows, float_encoding
from tokenmill.quant.formats import FLOATS, Format, Matrix, in_input_order, numpy_type, stack

Shape = tuple[int] | tuple[int, int]
_INTEGERS = {"i32": np.int32, "i64": np.int64}

# Every read opens the file, so rows that lie close together are read with those between them.
_MOST_ROWS_A_PICK = 4


@dataclass(frozen=True)
class Tensor:
    """A matrix, or a vector as one column."""

    origin: StoredArray
    rows: int
    format: Format
    read: Callable[[int, int], Matrix]
    """Reads the rows from a start up to a stop."""
    order: I32 | None = None
    """The input that each column multiplies, if they are not in order."""

    @property
    def encoded(self) -> EncodedRows | None:
        """It is part of `read`, so a tensor whose values are changed on the way has none."""
        return self.read if isinstance(self.read, EncodedRows) else None

    def section(self, first: int, rows: int) -> "Tensor":
        if (encoded := self.encoded) is not None:

            def read_bytes(start: int, stop: int) -> Bytes:
                return encoded.read_bytes(first + start, first + stop)

            return replace(self, rows=rows, read=EncodedRows(encoded.encoding, read_bytes))
        return replace(
            self, rows=rows, read=lambda start, stop: self.read(first + start, first + stop)
        )

    def split(self, counts: Sequence[int]) -> list["Tensor"]:
        return [
            self.section(end - rows, rows)
            for end, rows in zip(accumulate(counts), counts, strict=True)
        ]

    def picked(self, rows: Sequence[int] | NDArray[np.intp]) -> "Tensor":
        encoded = self.encoded

        def read(start: int, stop: int) -> Matrix:
            runs = _runs(np.array(rows[start:stop]))
            return stack([self.read(first, end).take(own) for first, end, own in runs])

        def read_bytes(start: int, stop: int) -> Bytes:
            assert encoded is not None
            runs = _runs(np.array(rows[start:stop]))
            return np.concatenate([encoded.read_bytes(first, end)[own] for first, end, own in runs])

        reader = read if encoded is None else EncodedRows(encoded.encoding, read_bytes)
        return replace(self, rows=len(rows), read=reader)

    def changed(self, change: Callable[[F32], F32], format: Format) -> "Tensor":
        """This tensor with `change` applied to its dequantized rows, in a float `format`."""

        def read(start: int, stop: int) -> Matrix:
            values = change(self.read(start, stop).dequantize())
            return Matrix(format, values.astype(numpy_type(format.codes)))

        return replace(self, format=format, read=read)

    def with_blocks_transposed(self, blocks: int, columns: int) -> "Tensor":
        """From [blocks * height, columns] to [blocks * columns, height].

        Quantization groups run along rows, so a quantized tensor becomes half floats.
        """
        height = self.rows // blocks
        format = FLOATS.get(self.format.codes, FLOATS["f16"])

        def read(start: int, stop: int) -> Matrix:
            first, end = start // columns, -(-stop // columns)
            stored = self.read(first * height, end * height).dequantize()
            by_block = in_input_order(stored, self.order).reshape(-1, height, columns)
            rows = by_block.transpose(0, 2, 1).reshape(-1, height)
            wanted = rows[start - first * columns : stop - first * columns]
            return Matrix(format, wanted.astype(numpy_type(format.codes), order="C"))

        return Tensor(self.origin, blocks * columns, format, read)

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
                    "This model has one tensor for both, so save it again without the other."
                )
            return matrix

        return replace(self, read=read)


def _runs(wanted: NDArray[np.intp]) -> list[tuple[int, int, NDArray[np.intp]]]:
    """The start and the stop of each read for these rows, and the rows to take from it."""
    runs = [wanted]
    if np.ptp(wanted) >= _MOST_ROWS_A_PICK * len(wanted):
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
    return [(int(run.min()), int(run.max()) + 1, run - run.min()) for run in runs]


def shape_of(rows: int, columns: int | None) -> Shape:
    return (rows,) if columns is None else (rows, columns)


def with_blocks_transposed(shape: Shape, blocks: int) -> Shape:
    """The shape of a matrix once each of its `blocks` is transposed. With none it stays."""
    return (blocks * shape[-1], shape[0] // blocks) if blocks else shape


def float_tensor(array: StoredArray, is_transposed: bool = False) -> Tensor:
    format = FLOATS[array.dtype]
    if not is_transposed:
        rows = EncodedRows(float_encoding(array.dtype), array.read_rows)
        return Tensor(array, array.shape[0], format, rows)

    def read(start: int, stop: int) -> Matrix:
        values = array.read((slice(None), slice(start, stop))).T
        return Matrix(format, np.ascontiguousarray(values).reshape(stop - start, -1))

    return Tensor(array, array.shape[1], format, read)


def _integers(array: StoredArray, rows: slice) -> NDArray[np.integer]:
    return array.read_bytes(rows).view(_INTEGERS[array.dtype])


class TensorStore(ABC):
    """A model's tensors, under the names that its plan gives them."""

    def __init__(self, arrays: ArrayCatalog, settings: object = None) -> None:
        self.arrays = arrays
        self.settings = settings
        """Whatever decides the values, apart from the files that hold the arrays."""
        self.naming = Naming()

    def adopt(self, naming: Naming) -> None:
        """Takes the family's tensor names. It is called before any tensor is looked for."""
        self.naming = naming

    @property
    def stored_names(self) -> Container[str]:
        """Where a family looks for the tensors that its config does not announce."""
        return self.arrays

    @property
    def has_vision_tower(self) -> bool:
        return any("vision" in array.name or "visual" in array.name for array in self.arrays.all)

    def has(self, name: str) -> bool:
        return name in self.arrays

    def find(self, segments: Mapping[str, int], columns: int | None) -> list[Tensor]:
        """The tensors of a fused weight, each with its number of rows."""
        return [self.tensor(name, shape_of(rows, columns)) for name, rows in segments.items()]

    @abstractmethod
    def tensor(self, name: str, shape: Shape) -> Tensor: ...

    def integer_tensor(self, stored: str, shape: Shape) -> Tensor:
        array, format = self.arrays.take(stored, _INTEGERS, shape), FLOATS["f32"]

        def read(start: int, stop: int) -> Matrix:
            return Matrix(format, _integers(array, slice(start, stop)).astype(np.float32))

        return Tensor(array, shape[0], format, read)

    def check_constants(self) -> None:
        for name, values in self.naming.constants.items():
            if name in self.arrays:
                array = self.arrays.take(name, _INTEGERS, (len(values),))
                if _integers(array, slice(None)).ravel().tolist() != list(values):
                    raise ModelLoadError(f"{array} is not {list(values)}. {self.arrays.mismatch}")

    def finish(self) -> None:
        """Called when all that the model needs is found, to pass over harmless leftovers."""
        return
