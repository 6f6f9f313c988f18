"""The description of a matrix that every loader ends in, and every back end packs from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

CodeType = Literal[
    "f32", "f16", "bf16", "e4m3", "e5m2", "u0", "u1", "u2", "u3", "u4", "u5", "u6", "u8"
]
EntryType = Literal["u9", "u10", "u12", "u13"]
FieldType = (
    Literal["f32", "f16", "bf16", "e8m0", "ue4m3", "odd4", "u4", "u6", "u8", "i6", "i8"] | EntryType
)
"""An e8m0 byte n stands for 2 ** (n - 128), and an odd4 for 2n + 1. A ue4m3 byte is an e4m3 float
without a sign."""
FIELD_ROLES = ("superscale", "scale", "superoffset", "offset", "zero", "entry")

SUPER_GROUP = 256

_PLAIN_TYPES: dict[str, type[np.generic]] = {
    "f32": np.float32,
    "f16": np.float16,
    "i6": np.int8,
    "i8": np.int8,
}
_PLAIN_TYPES |= dict.fromkeys(get_args(EntryType), np.uint16)
_LIBRARY_TYPES = {"bf16": "bfloat16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_FIRST_NANS = {"e8m0": 0xFF, "ue4m3": 0x7F}


def bits_of(kind: CodeType | FieldType) -> int:
    return 8 if "m" in kind else int(kind.lstrip("bdfiou"))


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
    """A format's group size. A group that spans the whole row is rounded up to suit the kernels."""
    return size if size < columns else -(-columns // SUPER_GROUP) * SUPER_GROUP


@dataclass(frozen=True)
class Format:
    """A weight is its code's value times scale times superscale, plus offset times superoffset.

    A float code is its own value. An integer one picks from `levels`, or counts from `zero`, or
    from 0 if there is an offset, or else from the middle of its range. `factor` multiplies every
    weight, and so keeps levels and scales whole numbers.

    The four bits that pick one of the 16 levels may be stored in less. The field `entry` then gives
    each group's row of the `codebook`, and a code of one bit is the top bit of the four.
    """

    name: str = field(compare=False, repr=False)
    codes: CodeType
    scale: Field | None = None
    superscale: Field | None = None
    offset: Field | None = None
    superoffset: Field | None = None
    zero: Field | None = None
    levels: tuple[int, ...] | None = None
    factor: float = 1.0
    entry: Field | None = None
    codebook: bytes = field(default=b"", repr=False)
    """[entries, entry.group]"""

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

    @property
    def is_compact(self) -> bool:
        return self.codes in ("u0", "u1")

    def expanded(self) -> "Format":
        """The same values with a 4-bit code for each, if they are stored in less."""
        return replace(self, codes="u4", entry=None, codebook=b"") if self.is_compact else self

    def codebook_rows(self) -> NDArray[np.uint8]:
        assert self.entry is not None
        return np.frombuffer(self.codebook, np.uint8).reshape(-1, self.entry.group)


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

    def expanded(self) -> "Matrix":
        """This matrix in `Format.expanded`."""
        if not self.format.is_compact:
            return self
        codes, fields = self.codes << 3, dict(self.fields)
        if (entries := fields.pop("entry", None)) is not None:
            rows = self.format.codebook_rows().take(entries, axis=0)
            codes |= rows.reshape(len(codes), -1)[:, : codes.shape[1]]
        return Matrix(self.format.expanded(), codes, fields)

    def dequantize(self) -> NDArray[np.float32]:
        format = self.format
        if format.is_compact:
            return self.expanded().dequantize()
        values: NDArray[np.float32]
        if format.levels is not None:
            values = np.array(format.levels, np.float32)[self.codes]
        else:
            values = self.codes.astype(np.float32)
        if format.zero is not None:
            values -= self._spread("zero")
        elif format.is_integer and format.levels is None and format.offset is None:
            values -= format.middle
        factor = np.float32(format.factor)
        with np.errstate(over="ignore", invalid="ignore"):
            if format.scale is not None:
                values *= self._spread("scale") * (self._spread("superscale") * factor)
            if format.offset is not None:
                values += self._spread("offset") * (self._spread("superoffset") * factor)
        return values

    def is_finite(self) -> bool:
        """Whether a quantized matrix is free of NaN and infinity, which the kernels may hide."""
        for role, stored in self.fields.items():
            nan = _FIRST_NANS.get(self.format.fields[role].type)
            if not (np.isfinite(stored) if nan is None else stored < nan).all():
                return False
        return self.format.is_integer or bool(np.isfinite(self.codes).all())

    def numbers(self, role: str) -> NDArray[np.float32]:
        stored = self.fields[role]
        numbers: NDArray[np.float32]
        match self.format.fields[role].type:
            case "e8m0":
                numbers = np.ldexp(np.float32(1), stored - np.int32(128))
            case "ue4m3":
                exponents = (stored >> 3).astype(np.int32)
                fractions = (stored & 7).astype(np.float32) + np.float32(8) * (exponents > 0)
                numbers = np.ldexp(fractions, np.maximum(exponents, 1) - 10)
            case "odd4":
                numbers = 2 * stored.astype(np.float32) + 1
            case _:
                numbers = stored.astype(np.float32)
        return numbers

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
