"""A quantized tensor type of GGUF: the record of its blocks, and how they become a matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.quant.bits import Bytes
from tokenmill.quant.encoding import RowEncoding
from tokenmill.quant.formats import Format, Matrix

Blocks = NDArray[np.void]
Parts = dict[str, NDArray[Any]]
"""The codes and the fields by role, each as [rows, blocks, values of a block]."""


@dataclass(frozen=True)
class BlockType:
    format: Format
    layout: np.dtype[np.void]
    decode: Callable[[Blocks], Parts]
    encode: Callable[[Parts], Parts] | None = None
    only_moves_bits: bool = True
    """Whether `decode` is as simple as `RowEncoding` demands."""

    @cached_property
    def encoding(self) -> RowEncoding | None:
        if not self.only_moves_bits:
            return None
        block = self.read(np.zeros((1, self.layout.itemsize), np.uint8))
        return RowEncoding(self.format, block.codes.shape[1], self.layout.itemsize, self.read)

    def read(self, data: Bytes) -> Matrix:
        parts = self.decode(data.view(self.layout))
        flat = {
            name: np.ascontiguousarray(part).reshape(len(data), -1) for name, part in parts.items()
        }
        return Matrix(self.format, flat.pop("codes"), flat)

    def write(self, matrix: Matrix, block_columns: int) -> Blocks:
        assert self.encode is not None, f"{self.format.name} is not written"
        blocks = np.empty((len(matrix), matrix.codes.shape[1] // block_columns), self.layout)
        arrays = {"codes": matrix.codes, **matrix.fields}
        parts = {name: array.reshape(*blocks.shape, -1) for name, array in arrays.items()}
        for name, values in (parts | self.encode(parts)).items():
            if name in (self.layout.names or ()):
                blocks[name] = values
        return blocks


def layout(**sizes: int | str) -> np.dtype[np.void]:
    """The record type of a block. Each field is given by its count of bytes or its NumPy type."""
    return np.dtype(
        [(name, f"({size},)u1" if isinstance(size, int) else size) for name, size in sizes.items()]
    )


HALF = "(1,)f2"


def as_stored(blocks: Blocks, *roles: str) -> Parts:
    return {role: blocks[role] for role in roles if role in (blocks.dtype.names or ())}
