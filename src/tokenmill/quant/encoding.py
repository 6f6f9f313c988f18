"""Rows as a file stores them, for back ends that can repack those bytes without decoding them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from tokenmill.quant.bits import Bytes
from tokenmill.quant.formats import FLOATS, Format, Matrix, bits_of, numpy_type


@dataclass(frozen=True, eq=False)
class RowEncoding:
    """A row is a list of blocks, and each bit of a block's codes and fields is a constant or an XOR
    of that block's bits. A block's columns divide 256."""

    format: Format
    block_columns: int
    block_bytes: int
    decode: Callable[[Bytes], Matrix]
    """Takes [rows, bytes of whole blocks]."""


@dataclass(frozen=True)
class EncodedRows:
    """Reads the rows from a start up to a stop: as a matrix when it is called, or as bytes."""

    encoding: RowEncoding
    read_bytes: Callable[[int, int], Bytes]

    def __call__(self, start: int, stop: int) -> Matrix:
        return self.encoding.decode(self.read_bytes(start, stop))


@cache
def float_encoding(kind: str) -> RowEncoding:
    format = FLOATS[kind]

    def decode(data: Bytes) -> Matrix:
        return Matrix(format, data.view(numpy_type(kind)))

    return RowEncoding(format, 1, bits_of(format.codes) // 8, decode)
