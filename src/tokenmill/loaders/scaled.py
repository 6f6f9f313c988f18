"""Scales that a whole tensor, a row or a block of rows and columns share, as with 8-bit floats."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.errors import ModelLoadError
from tokenmill.loaders.arrays import ArrayCatalog, StoredArray
from tokenmill.loaders.tensors import Tensor
from tokenmill.quant.formats import CodeType, Field, FieldType, Format, Matrix, group_for

SMALL_FLOATS = ("e4m3", "e5m2")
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
                if scales.shape == shape:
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
    if grid is None:
        scale = Field("f16", group_for(columns, columns))
    else:
        scale = Field(cast(FieldType, grid.array.dtype), grid.group)
    format = Format(f"fp8 {codes.dtype}", cast(CodeType, codes.dtype), scale)

    def read(start: int, stop: int) -> Matrix:
        scales = (
            np.ones((stop - start, 1), np.float16) if grid is None else grid.scales(start, stop)
        )
        return Matrix(format, codes.read(slice(start, stop)), {"scale": scales})

    return Tensor(codes, rows, format, read)
