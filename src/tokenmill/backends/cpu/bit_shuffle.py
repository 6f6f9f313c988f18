"""Packs a file's rows into tiles in native code, which has no knowledge of any format.

Decoding and then `packing.pack` only move bits, and XOR some. So running them once, on rows that
each have one bit set, shows where every bit goes. native/runtime/bit_shuffle.h repeats those moves.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu.memory import round_up
from tokenmill.backends.cpu.packing import (
    BLOCK_COLUMNS,
    PANEL_ROWS,
    STRETCH_COLUMNS,
    TILE_ROWS,
    pack,
    packed_size,
)
from tokenmill.native import _native
from tokenmill.quant.bits import Bytes
from tokenmill.quant.encoding import RowEncoding
from tokenmill.quant.formats import Format, bits_of

_NAN_BITS = {"f16": 0x7C00, "e8m0": 0xFF}


def pack_stored(encoding: RowEncoding, stored: Bytes) -> Bytes | None:
    """Equals `pack(encoding.decode(stored))`, or is None if a scale is not finite."""
    columns = stored.shape[1] // encoding.block_bytes * encoding.block_columns
    packed = np.empty(packed_size(encoding.format, len(stored), columns), np.uint8)
    tiles = packed.reshape(round_up(len(stored), PANEL_ROWS) // TILE_ROWS, -1)
    whole, rest = divmod(columns, STRETCH_COLUMNS)
    for count, width in ((whole, STRETCH_COLUMNS), (1, rest)):
        if count and width:
            shuffle = _shuffle(encoding, width)
            taken, filled = count * shuffle.stored_bytes, count * shuffle.tile_bytes
            if not shuffle.pack(stored[:, :taken], tiles[:, :filled]):
                return None
            stored, tiles = stored[:, taken:], tiles[:, filled:]
    return packed


@cache
def _shuffle(encoding: RowEncoding, columns: int) -> _native.BitShuffle:
    """For one stretch of so many columns."""
    size = columns // encoding.block_columns * encoding.block_bytes
    bits = np.arange(8 * size)
    probes = np.zeros((8 * size + 1, size), np.uint8)  # The last row gives the constants.
    probes[bits, bits // 8] = 1 << bits % 8
    tiles = pack(encoding.decode(probes)).reshape(
        round_up(len(probes), PANEL_ROWS) // TILE_ROWS, -1
    )
    lines, terms = [], []
    for word_bytes, *nan_bits in _lines(encoding.format, columns):
        line, tiles = tiles[:, : word_bytes * TILE_ROWS], tiles[:, word_bytes * TILE_ROWS :]
        words = line.copy().view(f"u{word_bytes}").ravel()[: len(probes)]
        own = _terms(words[:-1] ^ words[-1])
        lines.append((word_bytes, len(own), int(words[-1]), *nan_bits))
        terms += own
    assert tiles.size == 0, "the lines do not fill the stretch"
    return _native.BitShuffle(size, np.array(lines, np.uint32), np.array(terms, np.uint32))


def _lines(format: Format, columns: int) -> Iterator[tuple[int, int, int]]:
    """For each line of a stretch: the bytes of a row's word, and two masks that show a NaN."""
    width = round_up(columns, BLOCK_COLUMNS)
    for field in format.fields.values():
        bits, nan = bits_of(field.type), _NAN_BITS.get(field.type, 0)
        line = (2, nan, nan << 8 if bits == 8 else 0)
        yield from [line] * (round_up(-(-width // field.group) * bits, 16) // 16)
    word_bytes = 4 if format.is_integer else format.bits // 8
    yield from [(word_bytes, 0, 0)] * (width * format.bits // 8 // word_bytes)


def _terms(flips: NDArray[np.unsignedinteger]) -> list[tuple[int, int, int, int]]:
    """`flips` has, for each stored bit, the bits of a packed word that it changes.

    Bits that move equally far from one stored word share a term: (word, left, right, mask).
    """
    masks: dict[tuple[int, int], int] = {}
    for source in np.flatnonzero(flips).tolist():
        word, place = divmod(source, 32)
        left = int(flips[source])
        while left:
            target = left.bit_length() - 1
            left ^= 1 << target
            masks[word, target - place] = masks.get((word, target - place), 0) | 1 << target
    return [(word, max(move, 0), max(-move, 0), mask) for (word, move), mask in masks.items()]
