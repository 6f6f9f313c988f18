"""GGUF's quantized tensor types, as formats and matrices. Nothing is rounded on the way."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tokenmill.loaders.gguf.block_type import HALF, Blocks, BlockType, Parts, as_stored, layout
from tokenmill.loaders.gguf.codebook_blocks import CODEBOOK_TYPES
from tokenmill.quant.bits import Bytes, pack_bits, unpack_bits
from tokenmill.quant.formats import SUPER, Field, Format
from tokenmill.quant.recipes import MXFP4, NVFP4, Q4, Q5, Q6, Q8


def _short_block(blocks: Blocks) -> Parts:
    """Unpacks Q4_0, Q4_1, Q5_0 and Q5_1, whose blocks hold 32 weights."""
    codes = unpack_bits(blocks["low"], 4, 16)
    if "high" in (blocks.dtype.names or ()):
        codes |= unpack_bits(blocks["high"], 1) << 4
    return {"codes": codes, **as_stored(blocks, "scale", "offset")}


def _encode_short_block(parts: Parts) -> Parts:
    return {"low": pack_bits(parts["codes"], 4, 16), "high": pack_bits(parts["codes"] >> 4, 1)}


def _q8_0(blocks: Blocks) -> Parts:
    return {"codes": blocks["signed"] ^ 0x80, "scale": blocks["scale"]}


def _super_scales(blocks: Blocks) -> Parts:
    """A K-quant super-block's scale and offset. The offset is its minimum, negated."""
    return {"superscale": blocks["superscale"], "superoffset": -blocks["minimum"]}


def _q2_k(blocks: Blocks) -> Parts:
    fields = {"scale": blocks["scales"] & 15, "offset": blocks["scales"] >> 4}
    return {"codes": unpack_bits(blocks["low"], 2, 32), **fields, **_super_scales(blocks)}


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
        **_super_scales(blocks),
    }


def _q6_k(blocks: Blocks) -> Parts:
    codes = unpack_bits(blocks["low"], 4, 64) | unpack_bits(blocks["high"], 2, 32) << 4
    return {"codes": codes, **as_stored(blocks, "scale", "superscale")}


def _encode_q6_k(parts: Parts) -> Parts:
    return {"low": pack_bits(parts["codes"], 4, 64), "high": pack_bits(parts["codes"] >> 4, 2, 32)}


def _iq4_xs(blocks: Blocks) -> Parts:
    low, high = unpack_bits(blocks["low_scales"], 4), unpack_bits(blocks["high_scales"], 2)
    return {
        "codes": unpack_bits(blocks["low"], 4, 16),
        "scale": _signed_scales(low, high),
        "superscale": blocks["superscale"],
    }


def _nvfp4(blocks: Blocks) -> Parts:
    """llama.cpp reads the NaN among the scales as 0."""
    scales = np.where(blocks["scales"] == 0x7F, np.uint8(0), blocks["scales"] & 0x7F)
    return {"codes": unpack_bits(blocks["low"], 4, 8), "scale": scales}


def _q1_0(blocks: Blocks) -> Parts:
    codes = np.unpackbits(blocks["low"], axis=-1, bitorder="little")
    return {"codes": codes, "scale": blocks["scale"]}


def _from_minus_one(blocks: Blocks, run: int) -> Parts:
    """Q2_0 and TQ2_0 count from -1 to 2. Negated, that is the usual range of two bits."""
    return {"codes": unpack_bits(~blocks["low"], 2, run), "scale": -blocks["scale"]}


_HALF_32, _U4_16, _U6_32 = Field("f16", 32), Field("u4", 16), Field("u6", 32)
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

_TYPES = [
    BlockType(
        replace(Q8, name="Q8_0"),
        layout(scale=HALF, signed=32),
        _q8_0,
        lambda parts: {"signed": parts["codes"] ^ 0x80},
    ),
    BlockType(
        replace(Q4, name="Q4_0"), layout(scale=HALF, low=16), _short_block, _encode_short_block
    ),
    BlockType(
        Format("Q4_1", "u4", _HALF_32, offset=_HALF_32),
        layout(scale=HALF, offset=HALF, low=16),
        _short_block,
    ),
    BlockType(
        replace(Q5, name="Q5_0"),
        layout(scale=HALF, high=4, low=16),
        _short_block,
        _encode_short_block,
    ),
    BlockType(
        Format("Q5_1", "u5", _HALF_32, offset=_HALF_32),
        layout(scale=HALF, offset=HALF, high=4, low=16),
        _short_block,
    ),
    BlockType(
        Format("Q2_K", "u2", _U4_16, SUPER, _U4_16, SUPER),
        layout(scales=16, low=64, superscale=HALF, minimum=HALF),
        _q2_k,
    ),
    BlockType(
        Format("Q3_K", "u3", Field("i6", 16), SUPER),
        layout(high=32, low=64, low_scales=8, high_scales=4, superscale=HALF),
        _q3_k,
    ),
    BlockType(
        Format("Q4_K", "u4", _U6_32, SUPER, _U6_32, SUPER),
        layout(superscale=HALF, minimum=HALF, scales=12, low=128),
        _q4_k_or_q5_k,
    ),
    BlockType(
        Format("Q5_K", "u5", _U6_32, SUPER, _U6_32, SUPER),
        layout(superscale=HALF, minimum=HALF, scales=12, high=32, low=128),
        _q4_k_or_q5_k,
    ),
    BlockType(
        replace(Q6, name="Q6_K"),
        layout(low=128, high=64, scale="(16,)i1", superscale=HALF),
        _q6_k,
        _encode_q6_k,
    ),
    BlockType(
        Format("IQ4_NL", "u4", _HALF_32, levels=_NONLINEAR),
        layout(scale=HALF, low=16),
        _short_block,
    ),
    BlockType(
        Format("IQ4_XS", "u4", Field("i6", 32), SUPER, levels=_NONLINEAR),
        layout(superscale=HALF, high_scales=2, low_scales=4, low=128),
        _iq4_xs,
    ),
    BlockType(MXFP4, layout(scale=1, low=16), _short_block),
    BlockType(NVFP4, layout(scales=4, low=32), _nvfp4, only_moves_bits=False),
    BlockType(
        Format("Q1_0", "u1", Field("f16", 128), levels=(-1,) * 8 + (1,) * 8),
        layout(scale=HALF, low=16),
        _q1_0,
    ),
    BlockType(
        Format("Q2_0", "u2", Field("f16", 64)),
        layout(scale=HALF, low=16),
        partial(_from_minus_one, run=1),
    ),
    BlockType(
        Format("TQ2_0", "u2", Field("f16", 256)),
        layout(low=64, scale=HALF),
        partial(_from_minus_one, run=32),
    ),
    *CODEBOOK_TYPES,
]
BLOCK_TYPES = {kind.format.name: kind for kind in _TYPES}
