"""Matrix products straight from packed weights: of one matrix, a stack, or a matrix for each head.

A matrix's columns are cut into parts that depend on its shape alone. With few rows, each part has
programs of its own, and `sum_parts` adds the results in order. With many rows, one program takes
all columns. On an invariant target it then still sums part by part, which gives the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tokenmill.backends.gpu_layout import BLOCK
from tokenmill.backends.torch.kernels import decoding
from tokenmill.backends.torch.kernels.decoding import PLANE
from tokenmill.backends.torch.kernels.rows import sum_parts
from tokenmill.backends.torch.target import Target
from tokenmill.backends.torch.weights import FLOAT_TYPES, DeviceMatrix

ROW_TILES = (16, 64, 128)
# The columns are split until every multiprocessor of a large card has about two programs.
_WANTED_PROGRAMS = 256
_MOST_PARTS = 8
_FEWEST_COLUMNS_A_PART = 512
# So many row tiles take their turns at a tile of weights, while that is in the L2 cache.
_BAND = 8
# The type and its largest number. AMD's reads the bits of an e4m3 as half that number.
_FP8 = {"e4m3": (torch.float8_e4m3fn, 448.0), "e4m3fnuz": (torch.float8_e4m3fnuz, 240.0)}


class Assignment(NamedTuple):
    """Which member of a stack multiplies which rows. A choice is a row and one of its members."""

    order: torch.Tensor
    """The choices, sorted by member. Choice n belongs to row n // choices_a_row."""
    tiles: torch.Tensor
    """[tile, (member, start, stop)], with the ends in `order`. A tile may be empty."""
    tile_rows: int
    choices_a_row: int


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    step: int
    """The columns of one turn of the loop."""
    warps: int


def row_tile(rows: int) -> int:
    return next((tile for tile in ROW_TILES if rows <= tile), ROW_TILES[-1])


def most_tile_rows(target: Target, matrix: DeviceMatrix) -> int:
    """The registers bound it, without tensor cores or where a second sum joins decoded weights."""
    if matrix.input_type == torch.float32 and target.vendor is not None:
        return ROW_TILES[0]
    return ROW_TILES[1] if target.is_invariant and matrix.layout.group else ROW_TILES[2]


def _tiling(matrix: DeviceMatrix, rows: int, uses_fp8: bool) -> _Tiling:
    layout, is_few = matrix.layout, rows == ROW_TILES[0]
    warps = 8 if rows == ROW_TILES[-1] else 4
    if uses_fp8:
        return _Tiling(rows, 128, BLOCK, warps)
    if layout.coding == "u4":  # Wide tiles spread the loop's own instructions over more weights.
        is_long = is_few and layout.padded % (2 * BLOCK) == 0
        return _Tiling(rows, 128, 2 * BLOCK if is_long else BLOCK, 4 if is_few else 8)
    step = 32 if matrix.input_type == torch.float32 else 128 if is_few else 64
    if not layout.group:
        step = min(step, max(16, triton.next_power_of_2(layout.columns)))
    return _Tiling(rows, 128 if rows == ROW_TILES[-1] else 64, step, warps)


def _part_columns(matrix: DeviceMatrix, choices_a_row: int) -> int:
    """A multiple of every step, so that the parts do not depend on the tiling."""
    columns, tile = matrix.layout.columns, _tiling(matrix, ROW_TILES[0], False).outputs
    wanted = triton.cdiv(_WANTED_PROGRAMS, triton.cdiv(matrix.rows, tile) * choices_a_row)
    parts = max(1, min(_MOST_PARTS, wanted, columns // _FEWEST_COLUMNS_A_PART))
    return int(triton.cdiv(columns, parts * 2 * BLOCK) * 2 * BLOCK)


def multiply(
    target: Target,
    matrix: DeviceMatrix,
    x: torch.Tensor,
    bias: torch.Tensor | None = None,
    assignment: Assignment | None = None,
) -> torch.Tensor:
    """x @ matrix.T + bias, in float32.

    A stack needs an assignment, and gives a row for each choice. `x` then has a row for each row
    of the batch, or for each choice.
    """
    if assignment is None:
        rows, choices_a_row = len(x), 1
        tiles = triton.cdiv(rows, row_tile(rows))
    else:
        rows, choices_a_row = len(assignment.order), assignment.choices_a_row
        tiles = triton.cdiv(rows // choices_a_row, assignment.tile_rows) * choices_a_row
    part_columns = _part_columns(matrix, choices_a_row)
    parts = triton.cdiv(matrix.layout.columns, part_columns)
    is_card_full = tiles * triton.cdiv(matrix.rows, 128) >= _WANTED_PROGRAMS // 2
    splits = 1 if is_card_full and rows > ROW_TILES[0] * choices_a_row else parts
    out = x.new_empty((splits, rows, matrix.rows), dtype=torch.float32)
    _launch(target, matrix, x, out, bias=bias, assignment=assignment, part_columns=part_columns)
    return out[0] if splits == 1 else sum_parts(out.transpose(0, 1))


def add_product(
    target: Target, stack: DeviceMatrix, x: torch.Tensor, assignment: Assignment, out: torch.Tensor
) -> None:
    """Adds each assigned row's product to its row of `out`."""
    _launch(target, stack, x, out[None], assignment=assignment, adds=True)


def multiply_heads(
    target: Target, matrix: DeviceMatrix, x: torch.Tensor, out: torch.Tensor
) -> None:
    """x: [row, head, inputs]; out: [row, head, outputs]; matrix: [head * outputs, inputs]."""
    _launch(target, matrix, x, out.transpose(0, 1), by_head=True)


def _launch(
    target: Target,
    matrix: DeviceMatrix,
    x: torch.Tensor,
    out: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    assignment: Assignment | None = None,
    part_columns: int | None = None,
    adds: bool = False,
    by_head: bool = False,
) -> None:
    """out: [split or head, row, output]."""
    layout, arrays, (layers, rows, outputs) = matrix.layout, matrix.arrays, out.shape
    if not rows:
        return
    if assignment is None:
        tile_rows = min(row_tile(rows), most_tile_rows(target, matrix))
        tiles = triton.cdiv(rows, tile_rows)
    else:
        tile_rows, tiles = assignment.tile_rows, len(assignment.tiles)
    uses_fp8 = tile_rows == ROW_TILES[-1] and not by_head and _suits_fp8(target, matrix)
    tiling, x_scales, ptx = _tiling(matrix, tile_rows, uses_fp8), None, None
    if uses_fp8:
        x, x_scales = _as_fp8(x, str(target.fp8))
        codes = arrays["codes"].view(x.dtype)
    else:
        x = x.to(matrix.input_type)
        word = torch.int16 if layout.coding == "u4" else torch.uint8
        codes = arrays["codes"].view(FLOAT_TYPES.get(layout.coding, word))
    if layout.coding == "u4" and target.vendor == "nvidia" and x.dtype == torch.bfloat16:
        ptx = decoding.nibble_ptx(layout.middle, layout.levels)
    if x.stride(-1) != 1:
        x = x.contiguous()
    is_cut = part_columns is not None and part_columns < layout.columns
    # Few rows are always split, and a second sum would only take their registers.
    is_few = rows <= ROW_TILES[0] * (1 if assignment is None else assignment.choices_a_row)
    keeps_parts, band = target.is_invariant and is_cut and not is_few, min(_BAND, tiles)
    is_split = layers > 1 and not by_head
    grid = (band * triton.cdiv(outputs, tiling.outputs), triton.cdiv(tiles, band), layers)
    _product[grid](
        x,
        x_scales,
        codes,
        arrays.get("scales"),
        arrays.get("offsets"),
        bias,
        None if assignment is None else assignment.order,
        None if assignment is None else assignment.tiles,
        out,
        rows,
        tiles,
        band,
        rows // len(x),
        triton.cdiv(part_columns if is_split or keeps_parts else layout.columns, tiling.step),
        x.stride(0),
        x.stride(1) if by_head else 0,
        out.stride(1),
        out.stride(0) if by_head else 0,
        0 if assignment is None or codes.stride(0) == 0 else outputs,
        OUTPUTS=outputs,
        COLUMNS=layout.columns,
        CODE_STRIDE=codes.shape[-1],
        CODING=layout.coding,
        GROUP=layout.group,
        GROUPS=layout.groups,
        MIDDLE=layout.middle,
        LOW_LEVELS=int.from_bytes(layout.levels[:8], "little", signed=True),
        HIGH_LEVELS=int.from_bytes(layout.levels[8:], "little", signed=True),
        PTX=None if ptx is None else ptx.text,
        UNIT=1.0 if ptx is None else ptx.unit,
        BY_HEAD=by_head,
        ADDS=adds,
        KEEPS_PARTS=keeps_parts,
        TILE_ROWS=tiling.rows,
        TILE_OUTPUTS=tiling.outputs,
        STEP=tiling.step,
        # AMD's cards have 64 KB of shared memory, which hold one step ahead.
        STAGES=2 if target.vendor == "amd" else 3,
        num_warps=tiling.warps,
        **target.kernel_options,
    )


def _suits_fp8(target: Target, matrix: DeviceMatrix) -> bool:
    """It rounds the activations of large batches alone, so an invariant target does without."""
    layout = matrix.layout
    fits = layout.coding == "e4m3" and layout.group and layout.group % BLOCK == 0
    return bool(target.fp8 and not target.is_invariant and fits and not layout.has_offsets)


def _as_fp8(x: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, padded to whole blocks, and a scale for each row."""
    (kind, largest), padded = _FP8[name], triton.cdiv(x.shape[1], BLOCK) * BLOCK
    codes = x.new_empty((len(x), padded), dtype=kind)
    scales = x.new_empty(len(x), dtype=torch.float32)
    _round_to_fp8[(len(x),)](
        x,
        codes,
        scales,
        x.stride(0),
        COLUMNS=x.shape[1],
        PADDED=padded,
        LARGEST=largest,
        WEIGHT_FACTOR=2.0 if name == "e4m3fnuz" else 1.0,
        LANES=1024,
    )
    return codes, scales


@triton.jit
def _round_to_fp8(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    stride: int,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
    LARGEST: tl.constexpr,
    WEIGHT_FACTOR: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    own, highest = x + row * stride + lanes, tl.full((LANES,), 1e-20, tl.float32)
    for first in range(0, COLUMNS, LANES):
        values = tl.load(own + first, first + lanes < COLUMNS, 0.0).to(tl.float32)
        highest = tl.maximum(highest, tl.abs(values))
    scale = tl.max(highest) / LARGEST
    for first in range(0, PADDED, LANES):
        values = tl.load(own + first, first + lanes < COLUMNS, 0.0).to(tl.float32)
        rounded = (values / scale).to(codes.dtype.element_ty)
        tl.store(codes + row * PADDED + first + lanes, rounded, first + lanes < PADDED)
    tl.store(scales + row, scale * WEIGHT_FACTOR)


@triton.jit(do_not_specialize=["rows", "tile_count", "band", "choices_an_input", "steps_a_part"])
def _product(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    rows: int,
    tile_count: int,
    band: int,
    choices_an_input: int,
    steps_a_part: int,
    x_stride: int,
    x_head_stride: int,
    out_stride: int,
    out_head_stride: int,
    member_rows: int,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CODE_STRIDE: tl.constexpr,
    CODING: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    MIDDLE: tl.constexpr,
    LOW_LEVELS: tl.constexpr,
    HIGH_LEVELS: tl.constexpr,
    PTX: tl.constexpr,
    UNIT: tl.constexpr,
    BY_HEAD: tl.constexpr,
    ADDS: tl.constexpr,
    KEEPS_PARTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile = tl.program_id(1) * band + tl.program_id(0) % band
    member, start, stop = 0, tile * TILE_ROWS, rows
    if tiles is not None:
        member = tl.load(tiles + 3 * tile, tile < tile_count, 0)
        start = tl.load(tiles + 3 * tile + 1, tile < tile_count, 0)
        stop = tl.load(tiles + 3 * tile + 2, tile < tile_count, 0)
    if start >= stop:
        return

    # Rows and outputs past the end repeat the last, so that reading needs no mask.
    lanes = start + tl.arange(0, TILE_ROWS)
    out_rows = tl.minimum(lanes, stop - 1)
    if order is not None:
        out_rows = tl.load(order + out_rows)
    in_rows = (out_rows // choices_an_input).to(tl.int64)
    own = tl.program_id(0) // band * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    clamped, layer = tl.minimum(own, OUTPUTS - 1), tl.program_id(2).to(tl.int64)
    if BY_HEAD:
        part, weight_rows = 0, layer * OUTPUTS + clamped
        x, out = x + layer * x_head_stride, out + layer * out_head_stride
    else:
        part, weight_rows = tl.program_id(2), (member * member_rows + clamped).to(tl.int64)
        out += layer * rows * out_stride

    steps: tl.constexpr = (COLUMNS + STEP - 1) // STEP
    parts = 1
    if KEEPS_PARTS:
        parts = tl.where(tl.num_programs(2) == 1, tl.cdiv(steps, steps_a_part), 1)
    total = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    if bias is not None:
        total += tl.load(bias + member * OUTPUTS + clamped, part == 0, 0.0)[:, None]
    inputs, row_codes = x + in_rows[None, :] * x_stride, codes + weight_rows[:, None] * CODE_STRIDE
    for turn in range(parts):
        sums, first_step = tl.zeros_like(total), (part + turn) * steps_a_part
        last_step = tl.minimum(first_step + steps_a_part, steps)
        for step in tl.range(first_step, last_step, num_stages=STAGES):
            first = step * STEP
            if x_scales is not None:
                columns = first + tl.arange(0, STEP)
                weights = tl.load(row_codes + columns[None, :])
                block = tl.dot(weights, tl.load(inputs + columns[:, None]))
                scale = tl.load(scales + weight_rows * GROUPS + first // GROUP).to(tl.float32)
                sums += block * scale[:, None]
            elif scales is None and CODING != "u4":
                weights = tl.load(row_codes + first + tl.arange(0, STEP)[None, :])
                if weights.dtype != x.dtype.element_ty:
                    weights = decoding.decoded(weights, CODING)
                sums = _add_columns(sums, weights, inputs, first, COLUMNS, STEP)
            else:
                sums = _add_planes(
                    sums,
                    row_codes,
                    scales,
                    offsets,
                    weight_rows * GROUPS,
                    inputs,
                    first,
                    COLUMNS,
                    CODING,
                    GROUP,
                    MIDDLE,
                    LOW_LEVELS,
                    HIGH_LEVELS,
                    PTX,
                    UNIT,
                    STEP,
                )
        if x_scales is not None:
            sums *= tl.load(x_scales + in_rows)[None, :]
        total += sums * (1 / UNIT)

    places = out + out_rows[None, :].to(tl.int64) * out_stride + own[:, None]
    exists = (own[:, None] < OUTPUTS) & (lanes[None, :] < stop)
    if ADDS:
        total += tl.load(places, exists, 0.0)
    tl.store(places, total, exists)


@triton.jit
def _add_planes(
    sums: tl.tensor,
    row_codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    row_groups: tl.tensor,
    inputs: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    CODING: tl.constexpr,
    GROUP: tl.constexpr,
    MIDDLE: tl.constexpr,
    LOW_LEVELS: tl.constexpr,
    HIGH_LEVELS: tl.constexpr,
    PTX: tl.constexpr,
    UNIT: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Adds the products of STEP columns of scaled codes, times UNIT, plane by plane."""
    lanes = tl.arange(0, PLANE)[None, :]
    if scales is not None:
        own_scales = decoding.load_groups(scales + row_groups, first, GROUP, STEP)
    if offsets is not None:
        own_offsets = decoding.load_groups(offsets + row_groups, first, GROUP, STEP)
    for index in tl.static_range(STEP // PLANE):
        if CODING != "u4":
            weights = decoding.decoded(tl.load(row_codes + first + index * PLANE + lanes), CODING)
            weights -= MIDDLE
        else:
            if index % 4 == 0:
                words = tl.load(row_codes + (first // STEP * (STEP // 4) + index * 8) + lanes)
                if PTX is not None:
                    planes = decoding.planes_by_ptx(words, PTX)
            if PTX is not None:
                weights = planes[index % 4]
            else:
                weights = decoding.plane_of(words, index % 4, LOW_LEVELS, HIGH_LEVELS) - MIDDLE
        if scales is not None:
            scale = decoding.groups_of_plane(own_scales, first, index, GROUP, 1.0, weights.dtype)
            if offsets is None:
                weights *= scale
            else:
                offset = decoding.groups_of_plane(
                    own_offsets, first, index, GROUP, UNIT, weights.dtype
                )
                weights = tl.fma(weights, scale, offset)
        sums = _add_columns(sums, weights, inputs, first + index * PLANE, COLUMNS, STEP)
    return sums


@triton.jit
def _add_columns(
    sums: tl.tensor,
    weights: tl.tensor,
    inputs: tl.tensor,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    columns = first + tl.arange(0, weights.shape[1])[:, None]
    if COLUMNS % STEP == 0:
        x = tl.load(inputs + columns)
    else:
        x = tl.load(inputs + columns, columns < COLUMNS, 0.0)
    return tl.dot(weights.to(x.dtype), x, sums, input_precision="ieee")
