"""GGUF's tensor types whose weights come in groups from a codebook, which llama.cpp calls a grid.

They keep their entries in memory too. Only a sign that the file leaves implicit is stored.
"""

from typing import Any

import numpy as np
from gguf import quants
from numpy.typing import NDArray

from tokenmill.loaders.gguf.block_type import HALF, Blocks, BlockType, Parts, as_stored, layout
from tokenmill.quant.bits import Bytes, unpack_bits
from tokenmill.quant.formats import SUPER, CodeType, Field, FieldType, Format

_SIGN_SHIFTS = np.array([0, 7, 14, 21], np.uint32)
_THREE_BIT_SHIFTS = np.array([0, 3, 6, 9], np.uint16)
_POWERS_OF_THREE = 3 ** np.arange(8, dtype=np.uint16)


def _format(
    name: str, codes: CodeType, entry: FieldType, grid: NDArray[Any], scale: Field, factor: float
) -> Format:
    """`grid` is [entries, weights]. A code of one bit negates its weight."""
    values = np.unique(grid)
    lower = [*map(int, values), *[0] * (8 - len(values))]
    return Format(
        name,
        codes,
        scale,
        superscale=SUPER if scale.type == "odd4" else None,
        levels=(*lower, *(-level for level in lower)),
        factor=factor,
        entry=Field(entry, grid.shape[1]),
        codebook=np.searchsorted(values, grid).astype(np.uint8).tobytes(),
    )


def _grid(name: str) -> NDArray[Any]:
    kind = getattr(quants, name)
    kind.init_grid()
    return np.reshape(kind.grid, kind.grid_shape)


def _signed(name: str, entry: FieldType, scale_group: int, factor: float) -> Format:
    return _format(name, "u1", entry, _grid(name), Field("odd4", scale_group), factor)


def _shifted(name: str, scale_group: int) -> Format:
    """IQ1 adds or subtracts an eighth. The top bit of an entry says which."""
    eighths = 8 * _grid(name)
    grid = np.concatenate([eighths + 1, eighths - 1])
    return _format(name, "u0", "u12", grid, Field("odd4", scale_group), 1 / 8)


def _signs(data: Bytes) -> Bytes:
    return np.unpackbits(data, axis=-1, bitorder="little")


def _even_signs(sevens: NDArray[Any]) -> Bytes:
    """Eight signs from the lowest seven bits. The last makes the number of minus signs even."""
    return _signs(np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8).take(sevens & 127))


def _no_codes(blocks: Blocks) -> Bytes:
    return np.zeros((*blocks.shape, 256), np.uint8)


def _entries(low: Bytes, high: NDArray[Any]) -> NDArray[Any]:
    return low | high.reshape(low.shape).astype(np.uint16) << 8


def _signs_and_scales(words: NDArray[np.uint32]) -> Parts:
    """A word has the signs of 32 weights, and their scale in its top nibble."""
    codes = _even_signs(words[..., None] >> _SIGN_SHIFTS)
    return {"codes": codes, "scale": (words >> 28).astype(np.uint8)}


def _iq2_xxs(blocks: Blocks) -> Parts:
    entries = np.ascontiguousarray(blocks["words"][..., 0]).view(np.uint8)
    parts = _signs_and_scales(blocks["words"][..., 1])
    return {**parts, "entry": entries, **as_stored(blocks, "superscale")}


def _iq3_xxs(blocks: Blocks) -> Parts:
    return {**_signs_and_scales(blocks["words"]), **as_stored(blocks, "entry", "superscale")}


def _iq2_xs(blocks: Blocks) -> Parts:
    return {
        "codes": _even_signs(blocks["words"] >> 9),
        "entry": blocks["words"] & 511,
        "scale": unpack_bits(blocks["scales"], 4),
        "superscale": blocks["superscale"],
    }


def _iq2_s_or_iq3_s(blocks: Blocks) -> Parts:
    low, high = blocks["low"], blocks["high"]
    return {
        "codes": _signs(blocks["signs"]),
        "entry": _entries(low, unpack_bits(high, 8 * high.shape[-1] // low.shape[-1])),
        "scale": unpack_bits(blocks["scales"], 4),
        "superscale": blocks["superscale"],
    }


def _iq1_s(blocks: Blocks) -> Parts:
    """A word has the high bits of four entries, their scale, and the sign of their eighth."""
    words = blocks["words"][..., None]
    return {
        "codes": _no_codes(blocks),
        "entry": _entries(blocks["low"], words >> _THREE_BIT_SHIFTS & 7 | words >> 15 << 3),
        "scale": (words >> 12 & 7).astype(np.uint8),
        "superscale": blocks["superscale"],
    }


def _iq1_m(blocks: Blocks) -> Parts:
    """A word has four scales, and a nibble of the superscale."""
    words = blocks["words"]
    nibbles = words >> 12 << np.array([0, 4, 8, 12], np.uint16)
    return {
        "codes": _no_codes(blocks),
        "entry": _entries(blocks["low"], unpack_bits(blocks["high"], 4)),
        "scale": (words[..., None] >> _THREE_BIT_SHIFTS & 7).astype(np.uint8),
        "superscale": np.bitwise_or.reduce(nibbles, axis=-1).view(np.float16),
    }


def _trits(fractions: Bytes, count: int) -> NDArray[Any]:
    """A byte is a fraction in base 3. All first digits come first, then all second ones."""
    shifted = fractions[..., None, :] * _POWERS_OF_THREE[:count, None] & 255
    digits = shifted * 3 >> 8
    return digits.reshape(*fractions.shape[:-1], -1)


def _tq1_0(blocks: Blocks) -> Parts:
    """Five trits in a byte become eight in 13 bits, which makes a block exactly as large."""
    runs = [_trits(blocks["first"], 5), _trits(blocks["second"], 5), _trits(blocks["last"], 4)]
    entries = np.concatenate(runs, axis=-1).reshape(*blocks.shape, -1, 8) @ _POWERS_OF_THREE
    return {"codes": _no_codes(blocks), "entry": entries, "scale": blocks["scale"]}


_TERNARY_GRID = np.arange(1 << 13, dtype=np.int16)[:, None] // _POWERS_OF_THREE % 3 - 1

CODEBOOK_TYPES = [
    BlockType(_shifted("IQ1_S", 32), layout(superscale=HALF, low=32, words="(8,)u2"), _iq1_s),
    BlockType(_shifted("IQ1_M", 16), layout(low=32, high=16, words="(4,)u2"), _iq1_m),
    BlockType(
        _signed("IQ2_XXS", "u8", 32, 1 / 8), layout(superscale=HALF, words="(8,2)u4"), _iq2_xxs
    ),
    BlockType(
        _signed("IQ2_XS", "u9", 16, 1 / 8),
        layout(superscale=HALF, words="(32,)u2", scales=8),
        _iq2_xs,
    ),
    BlockType(
        _signed("IQ2_S", "u10", 16, 1 / 8),
        layout(superscale=HALF, low=32, signs=32, high=8, scales=8),
        _iq2_s_or_iq3_s,
    ),
    BlockType(
        _signed("IQ3_XXS", "u8", 32, 1 / 4),
        layout(superscale=HALF, entry=64, words="(8,)u4"),
        _iq3_xxs,
    ),
    BlockType(
        _signed("IQ3_S", "u9", 32, 1.0),
        layout(superscale=HALF, low=64, high=8, signs=32, scales=4),
        _iq2_s_or_iq3_s,
    ),
    BlockType(
        _format("TQ1_0", "u0", "u13", _TERNARY_GRID, Field("f16", 256), 1.0),
        layout(first=32, second=16, last=4, scale=HALF),
        _tq1_0,
        only_moves_bits=False,
    ),
]
