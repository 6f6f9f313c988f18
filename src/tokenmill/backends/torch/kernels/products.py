"""Matrix products straight from packed weights, of one matrix or of a stack of experts."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.gpu_layout import BLOCK
from tokenmill.backends.torch.weights import FLOAT_TYPES, DeviceMatrix

# With few rows the columns are split too, until every multiprocessor has several programs.
_WANTED_PROGRAMS = 512
_MOST_SPLITS = 8
_FEW_ROWS = 16


def multiply(
    matrix: DeviceMatrix, x: torch.Tensor, starts: torch.Tensor | None = None
) -> torch.Tensor:
    """With `starts`, member n of a stack takes the rows from starts[n] to starts[n + 1]."""
    layout, arrays, outputs = matrix.layout, matrix.arrays, matrix.rows
    codes = arrays["codes"].view(FLOAT_TYPES.get(layout.coding, torch.uint8))
    scales, x = arrays.get("scales"), x.to(matrix.input_type).contiguous()
    members = 1 if starts is None else len(codes)
    tile_rows = _FEW_ROWS if len(x) <= _FEW_ROWS * members else 64
    # In a narrower tile, two warps would decode each weight.
    tile_outputs = 32 if tile_rows == _FEW_ROWS and scales is None else 64
    row_tiles, output_tiles = triton.cdiv(len(x), tile_rows), triton.cdiv(outputs, tile_outputs)
    blocks, splits = layout.padded // BLOCK, 1
    if starts is None and row_tiles == 1:
        splits = max(1, min(_MOST_SPLITS, blocks // 4, _WANTED_PROGRAMS // output_tiles))
    out = x.new_empty((splits, len(x), outputs), dtype=torch.float32)
    if len(x):
        _product[(output_tiles, row_tiles if starts is None else members, splits)](
            x,
            codes,
            scales,
            arrays.get("offsets"),
            starts,
            out,
            len(x),
            outputs,
            0 if starts is None else codes.stride(0),
            0 if starts is None or scales is None else scales.stride(0),
            triton.cdiv(blocks, splits),
            COLUMNS=layout.columns,
            CODE_STRIDE=codes.shape[-1],
            CODING=layout.coding,
            GROUP=layout.group,
            GROUPS=layout.groups,
            MIDDLE=layout.middle,
            LOW_LEVELS=int.from_bytes(layout.levels[:8], "little", signed=True),
            HIGH_LEVELS=int.from_bytes(layout.levels[8:], "little", signed=True),
            TILE_ROWS=tile_rows,
            TILE_OUTPUTS=tile_outputs,
            HALF=BLOCK // 2,
            # With three stages, wide floats would need more shared memory than some cards have.
            num_stages=2 if x.dtype == torch.float32 else 3,
        )
    return out[0] if splits == 1 else out.sum(dim=0)


@triton.jit
def _by_column(
    numbers: tl.tensor,
    first: tl.tensor,
    GROUP: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """Each row's scales or offsets for HALF columns, read once a group where the groups allow."""
    if GROUP % HALF == 0:
        spread = tl.broadcast_to(tl.load(numbers + first // GROUP)[:, None], (TILE_OUTPUTS, HALF))
    elif HALF % GROUP == 0:
        own = tl.load(numbers[:, None] + first // GROUP + tl.arange(0, HALF // GROUP)[None, :])
        repeated = tl.broadcast_to(own[:, :, None], (TILE_OUTPUTS, HALF // GROUP, GROUP))
        spread = tl.reshape(repeated, (TILE_OUTPUTS, HALF))
    else:
        spread = tl.load(numbers[:, None] + (first + tl.arange(0, HALF))[None, :] // GROUP)
    return spread.to(tl.float32)


@triton.jit
def _decode(codes: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """8-bit floats go through half floats, since Ampere cannot convert them."""
    if CODING == "e5m2":
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif CODING == "e4m3":
        bits = ((codes & 127).to(tl.uint16) << 7) | ((codes & 128).to(tl.uint16) << 8)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif CODING == "u4" or CODING == "u8":
        # As the low bits of 2**23, which is much quicker than the instruction that converts.
        values = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    else:
        values = codes.to(tl.float32)
    return values


@triton.jit
def _look_up(nibbles: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """The 16 levels are the bytes of two 64-bit constants, so no memory is read."""
    words = tl.where(nibbles < 8, tl.full((1, 1), LOW, tl.int64), tl.full((1, 1), HIGH, tl.int64))
    return (words >> ((nibbles & 7) * 8).to(tl.int64)).to(tl.int32) & 255


@triton.jit
def _product(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    rows: int,
    outputs: int,
    member_codes: int,
    member_groups: int,
    blocks_a_split: int,
    COLUMNS: tl.constexpr,
    CODE_STRIDE: tl.constexpr,
    CODING: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    MIDDLE: tl.constexpr,
    LOW_LEVELS: tl.constexpr,
    HIGH_LEVELS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    own = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    # Outputs past the end repeat the last, so that reading weights needs no mask.
    clamped = tl.minimum(own, outputs - 1).to(tl.int64)
    member, split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    if starts is None:
        start = tl.program_id(1) * TILE_ROWS
        stop = tl.minimum(start + TILE_ROWS, rows)
    else:
        start = tl.load(starts + member).to(tl.int32)
        stop = tl.load(starts + member + 1).to(tl.int32)
    row_codes = codes + member * member_codes + clamped * CODE_STRIDE
    row_groups = member * member_groups + clamped * GROUPS
    lanes = tl.arange(0, HALF)
    last_block = tl.minimum((split + 1) * blocks_a_split, tl.cdiv(COLUMNS, 2 * HALF))

    for first_row in range(start, stop, TILE_ROWS):
        tokens = (first_row + tl.arange(0, TILE_ROWS)).to(tl.int64)
        total = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
        for block in range(split * blocks_a_split, last_block):
            if CODING == "u4":
                packed = tl.load(row_codes[:, None] + block * HALF + lanes[None, :])
            for half in tl.static_range(2):
                first = (2 * block + half) * HALF
                if CODING == "u4":
                    nibbles = (packed.to(tl.int32) >> (4 * half)) & 15
                    if LOW_LEVELS != 0:
                        nibbles = _look_up(nibbles, LOW_LEVELS, HIGH_LEVELS)
                    weights = _decode(nibbles, CODING)
                else:
                    weights = _decode(tl.load(row_codes[:, None] + first + lanes[None, :]), CODING)
                if scales is not None:
                    weights -= MIDDLE
                    weights *= _by_column(scales + row_groups, first, GROUP, TILE_OUTPUTS, HALF)
                if offsets is not None:
                    weights += _by_column(offsets + row_groups, first, GROUP, TILE_OUTPUTS, HALF)
                columns = (first + lanes)[:, None]
                exists = (columns < COLUMNS) & (tokens[None, :] < stop)
                inputs = tl.load(x + tokens[None, :] * COLUMNS + columns, exists, 0.0)
                total = tl.dot(weights.to(inputs.dtype), inputs, total, input_precision="ieee")
        places = (split * rows + tokens[None, :]) * outputs + own[:, None]
        tl.store(out + places, total, (own[:, None] < outputs) & (tokens[None, :] < stop))
