"""A matrix as the GPU back ends hold it: weight = code * scale + offset, by groups of columns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.backend import WeightSource
from tokenmill.ir.weights import WeightSpec, unstacked
from tokenmill.quant.formats import Format, Matrix

BLOCK = 128
"""Rows are padded to this. Byte j of a block of nibbles holds the columns j and j + 64."""

Coding = Literal["f32", "f16", "bf16", "e4m3", "e5m2", "u4", "u8"]
BITS: dict[Coding, int] = {"f32": 32, "f16": 16, "bf16": 16, "e4m3": 8, "e5m2": 8, "u4": 4, "u8": 8}

_BYTE_MIDDLE = 128


@dataclass(frozen=True)
class Layout:
    coding: Coding
    columns: int
    group: int = 0
    """The columns that share a scale, or 0 where there are no scales."""
    scale_type: Literal["f16", "f32"] = "f32"
    has_offsets: bool = False
    middle: int = 0
    """The zero point, which is subtracted from each code."""
    levels: bytes = b""
    """If there are any, each nibble picks its code from these 16."""

    @staticmethod
    def of(format: Format, columns: int) -> "Layout":
        format = format.expanded()
        coding: Any = format.codes
        if format.is_integer:
            coding = "u4" if format.bits <= 4 else "u8"
        if format.scale is None:
            return Layout(coding, columns)
        has_offsets = format.offset is not None or format.zero is not None
        middle = format.middle if format.is_integer and not has_offsets else 0
        is_half = format.scale.type == "f16" and format.superscale is None and format.factor == 1
        return Layout(
            coding=coding,
            columns=columns,
            group=math.gcd(*(field.group for field in format.fields.values())),
            scale_type="f16" if is_half else "f32",
            has_offsets=has_offsets,
            middle=middle if format.levels is None else _BYTE_MIDDLE,
            levels=bytes(level + _BYTE_MIDDLE for level in format.levels or ()),
        )

    @property
    def padded(self) -> int:
        return -(-self.columns // BLOCK) * BLOCK

    @property
    def groups(self) -> int:
        """The groups of a row, rounded up to an even number so that half floats fill words."""
        return 2 * -(-self.padded // (2 * self.group)) if self.group else 0

    @property
    def code_bytes(self) -> int:
        return self.padded * BITS[self.coding] // 8

    @property
    def row_bytes(self) -> int:
        group_bytes = (2 if self.scale_type == "f16" else 4) + 4 * self.has_offsets
        return self.code_bytes + self.groups * group_bytes

    def pack(self, matrix: Matrix) -> dict[str, NDArray[Any]]:
        """The "codes" as bytes, and the "scales" and "offsets" where there are any."""
        matrix = matrix.expanded()
        factor = np.float32(matrix.format.factor)
        arrays = {"codes": self._codes(matrix)}
        if self.group:
            scales = self._by_group(matrix, "scale") * (
                self._by_group(matrix, "superscale") * factor
            )
            arrays["scales"] = scales.astype(np.float16 if self.scale_type == "f16" else np.float32)
            if "zero" in matrix.fields:
                arrays["offsets"] = -self._by_group(matrix, "zero") * scales
            elif self.has_offsets:
                offsets = self._by_group(matrix, "offset")
                arrays["offsets"] = offsets * (self._by_group(matrix, "superoffset") * factor)
        return {name: np.ascontiguousarray(array) for name, array in arrays.items()}

    def _codes(self, matrix: Matrix) -> NDArray[Any]:
        codes = matrix.codes
        padded = np.zeros((len(codes), self.padded), codes.dtype)
        padded[:, : self.columns] = codes
        if self.coding != "u4":
            return padded.view(np.uint8)
        halves = padded.reshape(len(codes), -1, 2, BLOCK // 2)
        nibbles: NDArray[np.uint8] = halves[:, :, 0] | halves[:, :, 1] << 4
        return nibbles.reshape(len(codes), -1)

    def _by_group(self, matrix: Matrix, role: str) -> Any:
        if role not in matrix.fields:
            return np.float32(1)
        own = np.arange(self.groups) * self.group // matrix.format.fields[role].group
        return matrix.numbers(role).take(own, axis=1, mode="clip")


def weight_bytes(specs: Mapping[str, WeightSpec], source: WeightSource) -> int:
    total = 0
    for name, spec in unstacked(specs).items():
        if spec.columns is None:
            total += 4 * spec.rows
        else:
            parts = source.parts(name)
            total += sum(p.rows * Layout.of(p.format, spec.columns).row_bytes for p in parts)
    return total
