"""The layouts in which the kernels read matrices; see native/kernels/tile_layout.h."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu.memory import round_up
from tokenmill.native import _native
from tokenmill.quant.bits import Bytes
from tokenmill.quant.formats import Field, Format, Matrix, bits_of

TILE_ROWS = 16
PANEL_ROWS = 2 * TILE_ROWS
BLOCK_COLUMNS = 32
STRETCH_COLUMNS = 256

_PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


def native_format(format: Format) -> _native.MatrixFormat:
    fields = {
        _native.FieldRole[role]: (_native.FieldType[field.type], field.group)
        for role, field in format.fields.items()
    }
    return _native.MatrixFormat(_native.Coding[_coding(format)], fields, format.levels)


def _coding(format: Format) -> str:
    if format.levels is not None:
        return "levels"
    if format.codes == "u3" and any(field.group % 16 for field in format.fields.values()):
        return "u3_by_8"
    return f"{format.codes}_by_16" if format.codes in ("u2", "u3", "u6") else format.codes


def packed_size(format: Format, rows: int, columns: int) -> int:
    row_bytes = 0
    for _, count, width in _stretch_runs(columns):
        field_bits = (
            _slots(field, width) * bits_of(field.type) for field in format.fields.values()
        )
        row_bytes += (
            count * (sum(round_up(bits, 16) for bits in field_bits) + width * format.bits) // 8
        )
    return round_up(rows, PANEL_ROWS) * row_bytes


def pack(matrix: Matrix) -> Bytes:
    """Pack whole panels, filling up with zeros. Packed slabs join into a packed matrix."""
    columns = matrix.codes.shape[1]
    codes = _tiles(matrix.codes, round_up(columns, BLOCK_COLUMNS))
    runs = []
    for start, count, width in _stretch_runs(columns):
        firsts = start + STRETCH_COLUMNS * np.arange(count)
        pieces = [
            _pack_field(matrix.fields[role], field, firsts, width)
            for role, field in matrix.format.fields.items()
        ]
        pieces.append(_pack_codes(codes[:, :, start : start + count * width], matrix.format))
        by_stretch = [piece.reshape(len(codes), count, -1) for piece in pieces]
        runs.append(np.concatenate(by_stretch, axis=2).reshape(len(codes), -1))
    return np.concatenate(runs, axis=1).ravel()


def _stretch_runs(columns: int) -> Iterator[tuple[int, int, int]]:
    """The first column, the number and the width of the whole stretches, then of a shorter one."""
    whole, rest = divmod(round_up(columns, BLOCK_COLUMNS), STRETCH_COLUMNS)
    if whole:
        yield 0, whole, STRETCH_COLUMNS
    if rest:
        yield whole * STRETCH_COLUMNS, 1, rest


def _slots(field: Field, width: int) -> int:
    """A stretch repeats the value of a group that began before it."""
    crosses_stretches = STRETCH_COLUMNS % field.group != 0 and field.group % STRETCH_COLUMNS != 0
    return -(-width // field.group) + crosses_stretches


def _tiles(array: NDArray[Any], width: int) -> NDArray[Any]:
    """The array's raw bits as [tile, row of the tile, column]."""
    padded = np.zeros((round_up(len(array), PANEL_ROWS), width), f"u{array.itemsize}")
    padded[: len(array), : array.shape[1]] = array.view(padded.dtype)
    return padded.reshape(-1, TILE_ROWS, width)


def _rows_last(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(np.moveaxis(array, 1, -1)).view(np.uint8)


def _pack_field(values: NDArray[Any], field: Field, firsts: NDArray[Any], width: int) -> Bytes:
    groups = firsts[:, None] // field.group + np.arange(_slots(field, width))
    slots = _tiles(values, values.shape[1]).take(groups, axis=2, mode="clip")
    if (bits := bits_of(field.type)) >= 16:
        return _rows_last(slots)
    stream = np.unpackbits(slots[..., None], axis=-1, count=bits, bitorder="little")
    stream = stream.reshape(*slots.shape[:3], -1)
    stream = np.pad(stream, [(0, 0)] * 3 + [(0, -stream.shape[3] % 16)])
    return _rows_last(np.packbits(stream, axis=-1, bitorder="little").view(np.uint16))


def _pack_codes(codes: NDArray[Any], format: Format) -> Bytes:
    if not format.is_integer:
        return _rows_last(codes)
    # Four codes are moved as one word: [tile, row, block, quad].
    quads = codes.view(np.uint32).reshape(len(codes), TILE_ROWS, -1, BLOCK_COLUMNS // 4)
    planes = []
    for bits in _PLANES[format.bits]:
        places = 8 // bits
        own = quads & np.uint32(0x01010101 * ((1 << bits) - 1))
        lines = own[..., ::places].copy()
        for place in range(1, places):
            lines |= own[..., place::places] << np.uint32(place * bits)
        planes.append(lines)
        quads = quads >> np.uint32(bits)
    return _rows_last(np.concatenate(planes, axis=3))
