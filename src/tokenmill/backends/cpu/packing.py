"""The layouts in which the kernels read matrices; see native/kernels/tile_layout.h."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu.memory import round_up
from tokenmill.backends.cpu.records import FieldValue
from tokenmill.quant.bits import Bytes
from tokenmill.quant.formats import Field, Format, Matrix, bits_of

LAYOUT_VERSION = 1
"""Packages store these layouts, and must open in every later release. So a changed layout takes a
new coding, or else a new version that the C library converts the earlier ones to as it loads."""
TILE_ROWS = 16
PANEL_ROWS = 2 * TILE_ROWS
BLOCK_COLUMNS = 32
STRETCH_COLUMNS = 256

_PLANES = {1: (1,), 2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


def format_fields(format: Format) -> dict[str, FieldValue]:
    """The format's record in a lowered program."""
    levels = None if format.levels is None else list(format.levels)
    fields: dict[str, FieldValue] = {"coding": _coding(format), "levels": levels}
    fields |= {"factor": format.factor, "top_bits": int(format.codes == "u1")}
    for role, field in format.fields.items():
        fields |= {role: field.type, f"{role}_group": field.group}
    if format.entry is not None:  # The codebook's size gives the bits of an entry.
        fields |= {"entry": None, "codebook": _codebook_words(format.codebook_rows())}
    return fields


def _codebook_words(rows: Bytes) -> NDArray[np.int32]:
    """Each entry's first quad in the low nibbles of a word, and any second one in the high."""
    quads = rows.view(np.int32)
    return quads[:, 0] if quads.shape[1] == 1 else quads[:, 0] | quads[:, 1] << 4


def _coding(format: Format) -> str:
    if format.levels is not None:
        if format.scale is not None and format.scale.group % BLOCK_COLUMNS:
            return "levels_by_16"
        return "small_levels" if all(-16 <= level < 16 for level in format.levels) else "levels"
    if format.codes == "u3" and any(field.group % 16 for field in format.fields.values()):
        return "u3_by_8"
    return f"{format.codes}_by_16" if format.codes in ("u2", "u3", "u6") else format.codes


@cache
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
        if matrix.format.bits:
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
    # [slot, tile, stretch, row], so that each slot is moved in one piece.
    slots = np.ascontiguousarray(slots.transpose(3, 0, 2, 1), np.uint16) & (1 << bits) - 1
    words = np.zeros((-(-len(slots) * bits // 16), *slots.shape[1:]), np.uint16)
    for index, slot in enumerate(slots):
        word, shift = divmod(index * bits, 16)
        words[word] |= slot << shift
        if shift + bits > 16:
            words[word + 1] = slot >> (16 - shift)
    return np.ascontiguousarray(words.transpose(1, 2, 0, 3)).view(np.uint8)


def _pack_codes(codes: NDArray[Any], format: Format) -> Bytes:
    if not format.is_integer:
        return _rows_last(codes)
    # Four codes are moved as one word: [tile, row, block, quad].
    quads = codes.view(np.uint32).reshape(len(codes), TILE_ROWS, -1, BLOCK_COLUMNS // 4)
    if format.bits == 1:  # The even quads go first, since they become the lines' low nibbles.
        quads = quads[..., [0, 2, 4, 6, 1, 3, 5, 7]]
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
