"""GGUF's quantized tensor types, as formats and matrices. Nothing is rounded on the way."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.quant.bits import Bytes, pack_bits, unpack_bits
from tokenmill.quant.formats import SUPER, Field, Format, Matrix
from tokenmill.quant.recipes import Q4, Q5, Q6, Q8

Blocks = NDArray[np.void]
Parts = dict[str, NDArray[Any]]
"""The codes and the fields by role, each as [rows, blocks, values of a block]."""


@dataclass(frozen=True)
class BlockType:
    format: Format
    layout: np.dtype[np.void]
    decode: Callable[[Blocks], Parts]
    encode: Callable[[Parts], Parts] | None = None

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


def _layout(**sizes: int | str) -> np.dtype[np.void]:
    """A number is a count of bytes, and a text a NumPy type."""
    return np.dtype(
        [(name, f"({size},)u1" if isinstance(size, int) else size) for name, size in sizes.items()]
    )


_HALF = "(1,)f2"


def _as_stored(blocks: Blocks, *roles: str) -> Parts:
    return {role: blocks[role] for role in roles if role in (blocks.dtype.names or ())}


def _short_block(blocks: Blocks) -> Parts:
    """The types of 32 weights with 4 or 5 bits."""
    codes = unpack_bits(blocks["low"], 4, 16)
    if "high" in (blocks.dtype.names or ()):
        codes |= unpack_bits(blocks["high"], 1) << 4
    return {"codes": codes, **_as_stored(blocks, "scale", "offset")}


def _encode_short_block(parts: Parts) -> Parts:
    return {"low": pack_bits(parts["codes"], 4, 16), "high": pack_bits(parts["codes"] >> 4, 1)}


def _q8_0(blocks: Blocks) -> Parts:
    return {"codes": blocks["signed"] ^ 0x80, "scale": blocks["scale"]}


def _supers(blocks: Blocks) -> Parts:
    """K-quants subtract their minimum."""
    return {"superscale": blocks["superscale"], "superoffset": -blocks["minimum"]}


def _q2_k(blocks: Blocks) -> Parts:
    fields = {"scale": blocks["scales"] & 15, "offset": blocks["scales"] >> 4}
    return {"codes": unpack_bits(blocks["low"], 2, 32), **fields, **_supers(blocks)}


def _signed_scales(low: Bytes, high: Bytes) -> NDArray[np.int8]:
    scales: NDArray[np.int8] = (low | high << 4).view(np.int8) - np.int8(32)
    return scales


def _q3_k(blocks: Blocks) -> Parts:
    low, high = unpack_bits(blocks["low_scales"], 4, 8), unpack_bits(blocks["high_scales"], 2, 4)
    return {
        "codes": unpack_bits(blocks["low"], 2, 32) | unpack_bits(blocks["high"], 1, 32) << 2,
        "scale": _signed_scales(low, high),
        "superscale": blocks["superscale"],
    }


def _q4_k_or_q5_k(blocks: Blocks) -> Parts:
    codes = unpack_bits(blocks["low"], 4, 32)
    if "high" in (blocks.dtype.names or ()):
        codes |= unpack_bits(blocks["high"], 1, 32) << 4
    # The first four of each have 6 bits of a byte. The spare bits and a nibble make the other four.
    scales, offsets, nibbles = np.split(blocks["scales"], 3, axis=-1)
    return {
        "codes": codes,
        "scale": np.concatenate([scales & 63, nibbles & 15 | scales >> 6 << 4], axis=-1),
        "offset": np.concatenate([offsets & 63, nibbles >> 4 | offsets >> 6 << 4], axis=-1),
        **_supers(blocks),
    }


def _q6_k(blocks: Blocks) -> Parts:
    codes = unpack_bits(blocks["low"], 4, 64) | unpack_bits(blocks["high"], 2, 32) << 4
    return {"codes": codes, **_as_stored(blocks, "scale", "superscale")}


def _encode_q6_k(parts: Parts) -> Parts:
    return {"low": pack_bits(parts["codes"], 4, 64), "high": pack_bits(parts["codes"] >> 4, 2, 32)}


def _iq4_xs(blocks: Blocks) -> Parts:
    low, high = unpack_bits(blocks["low_scales"], 4), unpack_bits(blocks["high_scales"], 2)
    return {
        "codes": unpack_bits(blocks["low"], 4, 16),
        "scale": _signed_scales(low, high),
        "superscale": blocks["superscale"],
    }


_HALF_32, _U4_16, _U6_32 = Field("f16", 32), Field("u4", 16), Field("u6", 32)
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

_TYPES = [
    BlockType(
        replace(Q8, name="Q8_0"),
        _layout(scale=_HALF, signed=32),
        _q8_0,
        lambda parts: {"signed": parts["codes"] ^ 0x80},
    ),
    BlockType(
        replace(Q4, name="Q4_0"), _layout(scale=_HALF, low=16), _short_block, _encode_short_block
    ),
    BlockType(
        Format("Q4_1", "u4", _HALF_32, offset=_HALF_32),
        _layout(scale=_HALF, offset=_HALF, low=16),
        _short_block,
    ),
    BlockType(
        replace(Q5, name="Q5_0"),
        _layout(scale=_HALF, high=4, low=16),
        _short_block,
        _encode_short_block,
    ),
    BlockType(
        Format("Q5_1", "u5", _HALF_32, offset=_HALF_32),
        _layout(scale=_HALF, offset=_HALF, high=4, low=16),
        _short_block,
    ),
    BlockType(
        Format("Q2_K", "u2", _U4_16, SUPER, _U4_16, SUPER),
        _layout(scales=16, low=64, superscale=_HALF, minimum=_HALF),
        _q2_k,
    ),
    BlockType(
        Format("Q3_K", "u3", Field("i6", 16), SUPER),
        _layout(high=32, low=64, low_scales=8, high_scales=4, superscale=_HALF),
        _q3_k,
    ),
    BlockType(
        Format("Q4_K", "u4", _U6_32, SUPER, _U6_32, SUPER),
        _layout(superscale=_HALF, minimum=_HALF, scales=12, low=128),
        _q4_k_or_q5_k,
    ),
    BlockType(
        Format("Q5_K", "u5", _U6_32, SUPER, _U6_32, SUPER),
        _layout(superscale=_HALF, minimum=_HALF, scales=12, high=32, low=128),
        _q4_k_or_q5_k,
    ),
    BlockType(
        replace(Q6, name="Q6_K"),
        _layout(low=128, high=64, scale="(16,)i1", superscale=_HALF),
        _q6_k,
        _encode_q6_k,
    ),
    BlockType(
        Format("IQ4_NL", "u4", _HALF_32, levels=_NONLINEAR),
        _layout(scale=_HALF, low=16),
        _short_block,
    ),
    BlockType(
        Format("IQ4_XS", "u4", Field("i6", 32), SUPER, levels=_NONLINEAR),
        _layout(superscale=_HALF, high_scales=2, low_scales=4, low=128),
        _iq4_xs,
    ),
    BlockType(
        Format("MXFP4", "u4", Field("e8m0", 32), levels=_DOUBLED_E2M1),
        _layout(scale=1, low=16),
        _short_block,
    ),
]
BLOCK_TYPES = {kind.format.name: kind for kind in _TYPES}
