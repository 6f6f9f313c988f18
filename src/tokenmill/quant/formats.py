"""The description of a matrix that every loader ends in, and every back end packs from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

CodeType = Literal["f32", "f16", "bf16", "e4m3", "e5m2", "u2", "u3", "u4", "u5", "u6", "u8"]
FieldType = Literal["f32", "f16", "bf16", "e8m0", "u4", "u6", "u8", "i6", "i8"]
"""An e8m0 byte stands for 2 ** (byte - 128)."""
FIELD_ROLES = ("superscale", "scale", "superoffset", "offset", "zero")

SUPER_GROUP = 256

_PLAIN_TYPES = {"f32": np.float32, "f16": np.float16, "i6": np.int8, "i8": np.int8}
_LIBRARY_TYPES = {"bf16": "bfloat16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


def bits_of(kind: CodeType | FieldType) -> int:
    return 8 if kind.startswith("e") else int(kind.lstrip("bfiu"))


def numpy_type(kind: str) -> np.dtype[Any]:
    """The type of the arrays that hold codes or fields of this kind."""
    if kind not in _LIBRARY_TYPES:
        return np.dtype(_PLAIN_TYPES.get(kind, np.uint8))
    # This import takes half a second, which a start from the packed cache need not spend.
    import ml_dtypes

    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _LIBRARY_TYPES[kind]))
    return found


@dataclass(frozen=True)
class Field:
    """A number for each `group` consecutive columns of a row."""

    type: FieldType
    group: int


SUPER = Field("f16", SUPER_GROUP)


def group_for(size: int, columns: int) -> int:
    """One group for a whole row is given a size that suits every kernel."""
    return size if size < columns else -(-columns // SUPER_GROUP) * SUPER_GROUP


@dataclass(frozen=True)
class Format:
    """A weight is its code's value times scale times superscale, plus offset times superoffset.

    A float code is its own value. An integer one picks from `levels`, or counts from `zero`, or
    from 0 if there is an offset, or else from the middle of its range.
    """

    name: str = field(compare=False, repr=False)
    codes: CodeType
    scale: Field | None = None
    superscale: Field | None = None
    offset: Field | None = None
    superoffset: Field | None = None
    zero: Field | None = None
    levels: tuple[int, ...] | None = None

    @property
    def fields(self) -> dict[str, Field]:
        return {role: found for role in FIELD_ROLES if (found := getattr(self, role))}

    @property
    def bits(self) -> int:
        return bits_of(self.codes)

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def is_integer(self) -> bool:
        return self.codes.startswith("u")


FLOATS = {
    "f32": Format("f32", "f32"),
    "f16": Format("f16", "f16"),
    "bf16": Format("bf16", "bf16"),
}


@dataclass(frozen=True)
class Matrix:
    format: Format
    codes: NDArray[Any]
    """[rows, columns]"""
    fields: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """By role, [rows, groups]."""

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, rows: slice | NDArray[np.intp]) -> "Matrix":
        fields = {role: numbers[rows] for role, numbers in self.fields.items()}
        return Matrix(self.format, self.codes[rows], fields)

    def dequantize(self) -> NDArray[np.float32]:
        format = self.format
        values: NDArray[np.float32]
        if format.levels is not None:
            values = np.array(format.levels, np.float32)[self.codes]
        else:
            values = self.codes.astype(np.float32)
        if format.zero is not None:
            values -= self._spread("zero")
        elif format.is_integer and format.levels is None and format.offset is None:
            values -= format.middle
        with np.errstate(over="ignore", invalid="ignore"):
            if format.scale is not None:
                values *= self._spread("scale") * self._spread("superscale")
            if format.offset is not None:
                values += self._spread("offset") * self._spread("superoffset")
        return values

    def is_finite(self) -> bool:
        """Of a quantized matrix. The kernels would turn some of its NaNs into numbers."""
        arrays = [self.numbers(role) for role in self.fields]
        if not self.format.is_integer:
            arrays.append(self.codes)
        return all(np.isfinite(array).all() for array in arrays)

    def numbers(self, role: str) -> NDArray[np.float32]:
        if self.format.fields[role].type == "e8m0":
            powers: NDArray[np.float32] = np.ldexp(np.float32(1), self.fields[role] - np.int32(128))
            return powers
        return self.fields[role].astype(np.float32)

    def _spread(self, role: str) -> NDArray[np.float32] | np.float32:
        if role not in self.fields:
            return np.float32(1)
        columns = self.codes.shape[1]
        group = self.format.fields[role].group
        spread: NDArray[np.float32] = self.numbers(role).repeat(group, axis=1)[:, :columns]
        return spread


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """Join matrices of one format, top to bottom."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    fields = {role: np.concatenate([m.fields[role] for m in matrices]) for role in first.fields}
    return Matrix(first.format, np.concatenate([m.codes for m in matrices]), fields)


def in_input_order(values: NDArray[Any], order: NDArray[np.int32] | None) -> NDArray[Any]:
    """Column j of a stored matrix multiplies the input `order[j]`."""
    return values if order is None else values[:, np.argsort(order)]
