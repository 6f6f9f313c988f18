"""Convolutions over tokens, and the recurrences of linear attention.

A recurrence keeps its slice of the state in registers and takes one token at a time. The chunked
form would use tensor cores, but its bits would depend on where a prompt is cut.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.inputs import Inputs
from tokenmill.ir.ops import Op
from tokenmill.ir.ops.convolve import Convolve
from tokenmill.ir.ops.recurrence import Recurrence

_CHANNELS = 256
_VALUE_LANES = 16
_ROWS_AT_ONCE = 8
# Each kernel lists these by name: Triton compiles a variant for the values within a tuple, even
# if `do_not_specialize` names the tuple.
_FROM_THE_BATCH = [
    *("row_starts", "past_lens", "table", "reads", "writes", "write_starts"),
    *("table_stride", "group"),
]


def _pages_of(op: Op, inputs: Inputs) -> tuple[torch.Tensor | int, ...]:
    """The arguments that `_FROM_THE_BATCH` names."""
    assert op.slot is not None
    arrays, group = inputs.arrays, op.slot.group
    table = inputs.table(group)
    return (
        *(arrays["row_starts"], arrays["past_lens"], table, arrays["state_reads"][group]),
        *(arrays["state_writes"], arrays["write_starts"], table.stride(0), group),
    )


@triton.jit
def _first_page(reads: tl.tensor, sequence: tl.tensor, own_page: tl.tensor) -> tl.tensor:
    named = tl.load(reads + sequence)
    return tl.where(named >= 0, named, own_page).to(tl.int64)


@triton.jit
def _write(
    writes: tl.tensor,
    index: tl.tensor,
    last: tl.tensor,
    group: int,
    stop: tl.tensor,
    own_page: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The row before which a state is written, and its page, or -1 if that is another group's.

    After a sequence's listed writes, at the index `last`, comes that of its own page.
    """
    is_listed = index < last
    is_ours = tl.load(writes + 3 * index, is_listed, group) == group
    end = tl.load(writes + 3 * index + 1, is_listed, stop - 1) + 1
    page = tl.load(writes + 3 * index + 2, is_listed, own_page)
    return end, tl.where(is_ours, page, -1).to(tl.int64)


def convolve(
    op: Convolve,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    state: torch.Tensor,
    inputs: Inputs,
) -> torch.Tensor:
    """state: [page, earlier row, channel]. Those rows must not be more than a prompt's tile has."""
    out, tiles = x.new_empty(x.shape, dtype=torch.float32), inputs.arrays["tiles"]
    kept_lanes = triton.next_power_of_2(state.shape[1])
    channels = max(16, _CHANNELS * 4 // max(4, kept_lanes))
    _convolve[(len(tiles), triton.cdiv(x.shape[1], channels))](
        x,
        weight,
        bias,
        state,
        out,
        tiles,
        *_pages_of(op, inputs),
        x.stride(0),
        state.stride(0),
        WIDTH=x.shape[1],
        TAPS=op.taps,
        DILATION=op.dilation,
        KEPT=state.shape[1],
        KEPT_LANES=kept_lanes,
        ROWS=_ROWS_AT_ONCE,
        LANES=channels,
    )
    return out


@triton.jit(do_not_specialize=["tiles", *_FROM_THE_BATCH])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    row_starts: tl.tensor,
    past_lens: tl.tensor,
    table: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    write_starts: tl.tensor,
    table_stride: int,
    group: int,
    stride: int,
    page_stride: int,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    KEPT: tl.constexpr,
    KEPT_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Only a sequence's first tile reads its state, so that tile can write all new states too."""
    tile = tiles + 5 * tl.program_id(0)
    sequence, first_row, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if count == 0:
        return
    start, stop = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    own_page = tl.load(table + sequence * table_stride)
    columns = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :]
    exists = columns < WIDTH
    earlier = state + _first_page(reads, sequence, own_page) * page_stride + columns
    has_past = exists & (tl.load(past_lens + sequence) > 0)

    for first in range(first_row, first_row + count, ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        is_own = rows < first_row + count
        total = tl.zeros((ROWS, LANES), tl.float32)
        for tap in tl.static_range(1 if weight is None else TAPS):
            read = rows - (TAPS - 1 - tap) * DILATION
            new = tl.load(x + read * stride + columns, exists & is_own & (read >= start), 0.0)
            old = tl.load(earlier + (read - start + KEPT) * WIDTH, has_past & (read < start), 0.0)
            term = new.to(tl.float32) + old
            if weight is not None:
                term *= tl.load(weight + columns * TAPS + tap, exists, 0.0)
            total += term
        if bias is not None:
            total += tl.load(bias + columns, exists, 0.0)
        tl.store(out + rows * WIDTH + columns, total, exists & is_own)

    if first_row == start:
        kept = tl.arange(0, KEPT_LANES)[:, None]
        before = tl.load(earlier + kept * WIDTH, has_past & (kept < KEPT), 0.0)
        tl.debug_barrier()  # The page that was read may be among those that are written.
        last = tl.load(write_starts + stop)
        for index in range(tl.load(write_starts + start), last + 1):
            end, page = _write(writes, index, last, group, stop, own_page)
            window = (end - KEPT + kept).to(tl.int64)
            is_written = exists & (kept < KEPT) & (page >= 0)
            recent = tl.load(x + window * stride + columns, is_written & (window >= start), 0.0)
            places = state + page * page_stride + columns
            tl.store(places + kept * WIDTH, recent.to(tl.float32), is_written & (window >= start))
            moved = kept - (end - start)
            tl.store(places + moved * WIDTH, before, is_written & (moved >= 0))


def recur(
    op: Recurrence,
    given: Sequence[torch.Tensor | None],
    bonus: torch.Tensor | None,
    state: torch.Tensor,
    inputs: Inputs,
) -> torch.Tensor:
    """`given` are the queries, keys, values, decay, strength and removal."""
    out = state.new_empty((len(inputs.arrays["places"]), op.out.width))
    key_lanes = triton.next_power_of_2(op.key_size)
    value_lanes = min(_VALUE_LANES, triton.next_power_of_2(op.value_size))
    sequences = len(inputs.arrays["past_lens"])
    _recur[(triton.cdiv(op.value_size, value_lanes), op.value_heads, sequences)](
        *given,
        bonus,
        state,
        out,
        *_pages_of(op, inputs),
        *(0 if x is None else x.stride(0) for x in given),
        state.stride(0),
        RULE=op.rule,
        HEADS=op.value_heads,
        SHARING=op.value_heads // op.key_heads,
        KEY_SIZE=op.key_size,
        VALUE_SIZE=op.value_size,
        KEY_LANES=key_lanes,
        VALUE_LANES=value_lanes,
        # One warp sums over the keys without a barrier.
        num_warps=max(1, key_lanes // 128),
    )
    return out


@triton.jit
def _by_key(row: tl.tensor, KEY_SIZE: tl.constexpr, KEY_LANES: tl.constexpr) -> tl.tensor:
    lanes = tl.arange(0, KEY_LANES)
    return tl.load(row + lanes, lanes < KEY_SIZE, 0.0).to(tl.float32)[:, None]


@triton.jit(do_not_specialize=_FROM_THE_BATCH)
def _recur(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    decays: tl.tensor,
    strengths: tl.tensor,
    removals: tl.tensor,
    bonuses: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    row_starts: tl.tensor,
    past_lens: tl.tensor,
    table: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    write_starts: tl.tensor,
    table_stride: int,
    group: int,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    decay_stride: int,
    strength_stride: int,
    removal_stride: int,
    page_stride: int,
    RULE: tl.constexpr,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
) -> None:
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, stop = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    if start >= stop:
        return
    columns = tl.program_id(0) * VALUE_LANES + tl.arange(0, VALUE_LANES)
    key_lanes, first_key = tl.arange(0, KEY_LANES)[:, None], head // SHARING * KEY_SIZE
    within = (head * KEY_SIZE + key_lanes) * VALUE_SIZE + columns[None, :]
    exists = (key_lanes < KEY_SIZE) & (columns < VALUE_SIZE)[None, :]
    own_page, has_past = tl.load(table + sequence * table_stride), tl.load(past_lens + sequence) > 0
    earlier = pages + _first_page(reads, sequence, own_page) * page_stride
    state = tl.load(earlier + within, exists & has_past, 0.0)
    if RULE == "rwkv6":
        bonus = _by_key(bonuses + first_key, KEY_SIZE, KEY_LANES)
    elif RULE == "mamba2":
        bonus = tl.load(bonuses + head)
    tl.debug_barrier()  # The page that was read may be among those that are written.

    own, last = head * VALUE_SIZE + columns, tl.load(write_starts + stop)
    for index in range(tl.load(write_starts + start), last + 1):
        end, page = _write(writes, index, last, group, stop, own_page)
        for row in tl.range(start.to(tl.int64), end.to(tl.int64), num_stages=3):
            query = _by_key(queries + row * query_stride + first_key, KEY_SIZE, KEY_LANES)
            key = _by_key(keys + row * key_stride + first_key, KEY_SIZE, KEY_LANES)
            value = tl.load(values + row * value_stride + own, columns < VALUE_SIZE, 0.0)
            value = value.to(tl.float32)
            if RULE == "rwkv6" or RULE == "rwkv7":
                decay = _by_key(decays + row * decay_stride + first_key, KEY_SIZE, KEY_LANES)
                change = key * value[None, :]
            else:
                state *= tl.load(decays + row * decay_stride + head).to(tl.float32)
                strength = tl.load(strengths + row * strength_stride + head).to(tl.float32)
            if RULE == "rwkv6":
                result = tl.sum(query * (state + bonus * change), 0)
                state = state * decay + change
            elif RULE == "rwkv7":
                rates = _by_key(strengths + row * strength_stride + first_key, KEY_SIZE, KEY_LANES)
                removal = _by_key(removals + row * removal_stride + first_key, KEY_SIZE, KEY_LANES)
                removed = rates * removal * tl.sum(removal * state, 0)[None, :]
                state = state * decay + (change - removed)
                result = tl.sum(query * state, 0)
            elif RULE == "delta":
                state += key * (strength * (value - tl.sum(key * state, 0)))[None, :]
                result = tl.sum(query * state, 0)
            else:
                state += key * (strength * value)[None, :]
                result = tl.sum(query * state, 0) + bonus * value
            tl.store(out + row * (HEADS * VALUE_SIZE) + own, result, columns < VALUE_SIZE)
        tl.store(pages + page * page_stride + within, state, exists & (page >= 0))
        start = end
