"""Turns packed codes into weights, inside a product's kernel.

A plane is 32 adjacent columns. A 16-bit word of nibbles holds one column of each of four planes, so
a register with two words yields the pairs of neighbours that tensor cores take, without a shuffle.
"""

import struct
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

PLANE = tl.constexpr(32)
# The planes of a word's nibbles, from the lowest, are 0, 2, 1 and 3.
_NIBBLE_OF_PLANE = (0, 2, 1, 3)


class NibblePtx(NamedTuple):
    """PTX from two words in $4 to a pair of bf16 for each plane, in $0 to $3."""

    text: str
    unit: float
    """Each result is (code - middle) times this power of two."""


@cache
def nibble_ptx(middle: int, levels: bytes) -> NibblePtx:
    if levels:
        return NibblePtx(_table_ptx([level - middle for level in levels]), 1.0)
    # The low byte of a bf16, read as an integer n, has the value n * 2**-133. So a mask turns a
    # nibble into a number, and one exact multiply-add scales it and subtracts the middle.
    unit = 2.0**-6
    lines = [
        ".reg .b32 word<2>, code, factor<2>, shift;",
        "mov.b32 word0, $4;",
        "shr.u32 word1, $4, 8;",
        f"mov.b32 factor0, {_bf16_pair(2.0**127)};",
        f"mov.b32 factor1, {_bf16_pair(2.0**123)};",
        f"mov.b32 shift, {_bf16_pair(-middle * unit)};",
    ]
    for plane, nibble in enumerate(_NIBBLE_OF_PLANE):
        byte, half = divmod(nibble, 2)
        lines.append(f"and.b32 code, word{byte}, {0x000F000F << 4 * half:#x};")
        lines.append(f"fma.rn.bf16x2 ${plane}, code, factor{half}, shift;")
    return NibblePtx("{\n" + "\n".join(lines) + "\n}", unit)


def _table_ptx(values: list[int]) -> str:
    """`prmt` looks up four nibbles at once in a table of eight bytes. It does so in each half of
    the 16 values, for their low and their high bytes, and the nibbles' top bits pick the half."""
    lines = [
        ".reg .b32 index<2>, pick<2>, lower, upper, byte<2>, pairs<4>;",
        "and.b32 index0, $4, 0x77777777;",
        "shr.u32 index1, index0, 16;",
        "shr.u32 pick0, $4, 1;",
        "and.b32 pick0, pick0, 0x44444444;",
        "or.b32 pick0, pick0, 0x32103210;",
        "shr.u32 pick1, pick0, 16;",
    ]
    for word in range(2):
        for byte in range(2):
            table = struct.unpack("<4I", bytes(_bf16(value) >> 8 * byte & 255 for value in values))
            lines.append(f"prmt.b32 lower, {table[0]:#x}, {table[1]:#x}, index{word};")
            lines.append(f"prmt.b32 upper, {table[2]:#x}, {table[3]:#x}, index{word};")
            lines.append(f"prmt.b32 byte{byte}, lower, upper, pick{word};")
        lines.append(f"prmt.b32 pairs{word}, byte0, byte1, 0x5140;")
        lines.append(f"prmt.b32 pairs{2 + word}, byte0, byte1, 0x7362;")
    for plane, nibble in enumerate(_NIBBLE_OF_PLANE):
        first, selector = nibble // 2 * 2, "0x7632" if nibble % 2 else "0x5410"
        lines.append(f"prmt.b32 ${plane}, pairs{first}, pairs{first + 1}, {selector};")
    return "{\n" + "\n".join(lines) + "\n}"


def _bf16(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value)[2:], "little")


def _bf16_pair(value: float) -> str:
    return f"{_bf16(value) * 0x10001:#x}"


@triton.jit
def planes_by_ptx(words: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    kinds: tl.constexpr = (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16)
    return tl.inline_asm_elementwise(PTX, "=r,=r,=r,=r,r", [words], kinds, True, 2)


@triton.jit
def plane_of(
    words: tl.tensor, INDEX: tl.constexpr, LOW_LEVELS: tl.constexpr, HIGH_LEVELS: tl.constexpr
) -> tl.tensor:
    """A plane's codes in float32. Any 16 levels are the bytes of two 64-bit constants."""
    codes = (words.to(tl.int32) >> (INDEX % 2 * 8 + INDEX // 2 * 4)) & 15
    if LOW_LEVELS != 0:
        low, high = tl.full((1, 1), LOW_LEVELS, tl.int64), tl.full((1, 1), HIGH_LEVELS, tl.int64)
        codes = (tl.where(codes < 8, low, high) >> ((codes & 7) * 8).to(tl.int64)).to(tl.int32)
        codes &= 255
    return decoded(codes, "u8")


@triton.jit
def decoded(codes: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """In float32. 8-bit floats go through half floats, since Ampere cannot convert them."""
    if CODING == "e5m2":
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif CODING == "e4m3":
        bits = ((codes & 127).to(tl.uint16) << 7) | ((codes & 128).to(tl.uint16) << 8)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif CODING == "u8":
        # As the low bits of 2**23, which is much quicker than the instruction that converts.
        values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    else:
        values = codes.to(tl.float32)
    return values


@triton.jit
def load_groups(
    numbers: tl.tensor, first: tl.tensor, GROUP: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """The scales or offsets of STEP columns from `first`, where `numbers` points at each row's.

    They are [row, group] in float32, or the pointers where the groups cross planes or steps.
    """
    if GROUP % STEP == 0:
        groups = tl.load(numbers + first // GROUP).to(tl.float32)[:, None]
    elif STEP % GROUP == 0 and GROUP >= PLANE // 2:
        own = first // STEP * (STEP // GROUP) + tl.arange(0, STEP // GROUP)
        groups = tl.load(numbers[:, None] + own[None, :]).to(tl.float32)
    else:
        groups = numbers[:, None]
    return groups


@triton.jit
def groups_of_plane(
    groups: tl.tensor,
    first: tl.tensor,
    INDEX: tl.constexpr,
    GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """What `load_groups` gave, times UNIT, in a shape that broadcasts to one of its planes."""
    lanes = tl.arange(0, PLANE)[None, :]
    if groups.dtype.is_ptr():
        numbers = tl.load(groups + (first + INDEX * PLANE + lanes) // GROUP)
        spread = (numbers.to(tl.float32) * UNIT).to(KIND)
    elif GROUP < PLANE:
        numbers = (groups * UNIT).to(KIND)
        left, right = _column(numbers, 2 * INDEX), _column(numbers, 2 * INDEX + 1)
        spread = tl.where(lanes < GROUP, left, right)
    else:
        spread = _column((groups * UNIT).to(KIND), INDEX * PLANE // GROUP)
    return spread


@triton.jit
def _column(numbers: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """numbers[:, INDEX, None], which Triton can take only by halving."""
    if numbers.shape[1] == 1:
        column = numbers
    else:
        halves = tl.split(tl.reshape(numbers, (numbers.shape[0], numbers.shape[1] // 2, 2)))
        column = _column(halves[INDEX % 2], INDEX // 2)
    return column
