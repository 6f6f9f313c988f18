"""Scales that a whole tensor, a row or a block of rows and columns share, as with small floats."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.loaders.tensors import Tensor
from tokenmill.quant.formats import (
    SUPER_GROUP,
    CodeType,
    Field,
    FieldType,
    Format,
    Matrix,
    group_for,
)

SMALL_FLOATS = ("e4m3", "e5m2")
POWERS_OF_TWO = ("e8m0", "u8")
"""The types under which e8m0 scales are saved."""
GROUP_MULTIPLE = 32


@dataclass(frozen=True)
class ScaleGrid:
    array: StoredArray
    shape: tuple[int, int]
    height: int
    group: int
    """The rows, and then the columns, that share a scale."""

    def rows_of(self, start: int, stop: int) -> NDArray[Any]:
        return np.arange(start, stop) // self.height

    def scales(self, start: int, stop: int) -> NDArray[Any]:
        return replace(self.array, shape=self.shape).read(self.rows_of(start, stop))


def scale_grid(
    arrays: ArrayCatalog, scales: StoredArray, rows: int, columns: int, blocks: Iterable[object]
) -> ScaleGrid:
    """`blocks` are the sizes that the settings name, each as [rows, columns]."""
    if math.prod(scales.shape) == 1:
        return ScaleGrid(scales, (1, 1), rows, group_for(columns, columns))
    if scales.shape in ((rows,), (rows, 1)):
        return ScaleGrid(scales, (rows, 1), 1, group_for(columns, columns))
    for block in blocks:
        match block:
            case [int(height), int(width)] if min(height, width) > 0:
                shape = (-(-rows // height), -(-columns // width))
                # ModelOpt's have axes of 1 for the rows and the columns within a block.
                if scales.shape in (shape, (shape[0], 1, shape[1], 1)):
                    return ScaleGrid(scales, shape, height, checked_group(scales, width, columns))
    raise arrays.misshapen(scales, f"that of the declared blocks of {rows} by {columns} weights")


def checked_group(scales: StoredArray, size: int, columns: int) -> int:
    group = group_for(size, columns)
    if group % GROUP_MULTIPLE:
        raise ModelLoadError(
            f"{scales} has groups of {size} inputs. "
            f"Use a copy of the model with a multiple of {GROUP_MULTIPLE}."
        )
    return group


def small_float_tensor(codes: StoredArray, grid: ScaleGrid | None) -> Tensor:
    rows, columns = codes.shape
    factor = 1.0
    if grid is None:
        scale = Field("f16", group_for(columns, columns))
    elif grid.array.dtype in POWERS_OF_TWO:
        scale, factor = Field("e8m0", grid.group), 2.0  # Their bias is 127, and ours is 128.
    else:
        scale = Field(cast(FieldType, grid.array.dtype), grid.group)
    format = Format(f"fp8 {codes.dtype}", cast(CodeType, codes.dtype), scale, factor=factor)

    def read(start: int, stop: int) -> Matrix:
        scales = (
            np.ones((stop - start, 1), np.float16) if grid is None else grid.scales(start, stop)
        )
        return Matrix(format, codes.read(slice(start, stop)), {"scale": scales})

    return Tensor(codes, rows, format, read)


def with_global_scale(tensor: Tensor, scale: StoredArray, divides: bool = False) -> Tensor:
    """An NVFP4 or FP8 tensor times one more number, or divided by it.

    That number becomes a superscale. As part of the format it would give each matrix a format of
    its own, so that none could be fused or stacked.
    """
    format = replace(tensor.format, superscale=Field("f32", SUPER_GROUP))

    def read(start: int, stop: int) -> Matrix:
        matrix, value = tensor.read(start, stop), np.float32(scale.read().item())
        shape = len(matrix), -(-matrix.codes.shape[1] // SUPER_GROUP)
        with np.errstate(divide="ignore"):
            superscales = np.full(shape, np.float32(1) / value if divides else value)
        return Matrix(format, matrix.codes, {**matrix.fields, "superscale": superscales})

    return replace(tensor, format=format, read=read)
