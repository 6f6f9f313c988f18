"""The layouts in which the kernels read matrices; see native/kernels/kernels.h."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu.memory import round_up
from tokenmill.quant.formats import (
    FLOAT_BYTES,
    INTEGER_BITS,
    FloatMatrix,
    IntegerMatrix,
    Matrix,
    WeightFormat,
)

TILE_ROWS = 16
PANEL_ROWS = 2 * TILE_ROWS
BLOCK_COLUMNS = 32
_SCALE_BYTES = 2


def packed_size(format: WeightFormat, rows: int, columns: int) -> int:
    if format in FLOAT_BYTES:
        row_block_bytes = BLOCK_COLUMNS * FLOAT_BYTES[format]
    else:
        row_block_bytes = BLOCK_COLUMNS * INTEGER_BITS[format] // 8 + _SCALE_BYTES
    blocks = round_up(columns, BLOCK_COLUMNS) // BLOCK_COLUMNS
    return round_up(rows, PANEL_ROWS) * blocks * row_block_bytes


def pack(matrix: Matrix) -> NDArray[np.uint8]:
    """Pack whole panels, filling up with zeros. Packed slabs join into a packed matrix."""
    if isinstance(matrix, FloatMatrix):
        return _pack_floats(matrix)
    return _pack_integers(matrix)


def _tiles(array: NDArray[Any]) -> NDArray[Any]:
    """Split the first axis into [tile, row of the tile]."""
    padded = np.zeros((round_up(len(array), PANEL_ROWS), *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded.reshape(-1, TILE_ROWS, *array.shape[1:])


def _pack_floats(matrix: FloatMatrix) -> NDArray[np.uint8]:
    bits = matrix.values.view(f"u{matrix.values.itemsize}")
    bits = np.pad(bits, ((0, 0), (0, -bits.shape[1] % BLOCK_COLUMNS)))
    return _tiles(bits).transpose(0, 2, 1).ravel().view(np.uint8)


def _pack_integers(matrix: IntegerMatrix) -> NDArray[np.uint8]:
    # Four codes are moved as one word: [tile, row, block, quad].
    quads = _tiles(matrix.codes).view(np.uint32)
    if matrix.bits == 4:
        quads = quads[..., 0::2] | quads[..., 1::2] << np.uint32(4)
    tiles, _, blocks, _ = quads.shape
    lines = np.ascontiguousarray(quads.transpose(0, 2, 3, 1)).reshape(tiles, blocks, -1)
    scales = np.ascontiguousarray(_tiles(matrix.scales).transpose(0, 2, 1))
    return np.concatenate([lines.view(np.uint8), scales.view(np.uint8)], axis=2).ravel()
