"""Kernels that treat each row alone: add and norm, gate, and rotate and store."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.inputs import Inputs
from tokenmill.ir.ops.norm import Norm
from tokenmill.ir.state import PAGE_TOKENS

GATES = ("silu", "gelu_tanh")
_GATE_COLUMNS = 1024


def norm(
    op: Norm,
    x: torch.Tensor,
    added: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    kind: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The norm of x + added, and that sum if there is an `added`."""
    out = x.new_empty(x.shape, dtype=kind)
    total = None if added is None else x.new_empty(x.shape, dtype=torch.float32)
    lanes = triton.next_power_of_2(op.group)
    if len(x):
        _norm[(len(x), x.shape[1] // op.group)](
            x,
            added,
            weight,
            bias,
            out,
            total,
            x.stride(0),
            0 if added is None else added.stride(0),
            op.epsilon,
            WIDTH=x.shape[1],
            WEIGHTS=1 if weight is None else len(weight),
            BIASES=1 if bias is None else len(bias),
            GROUP=op.group,
            CENTERS=op.centers,
            LANES=lanes,
            num_warps=8 if lanes > 2048 else 4,
        )
    return out, total


@triton.jit
def _norm(
    x: tl.tensor,
    added: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    x_stride: int,
    added_stride: int,
    epsilon: float,
    WIDTH: tl.constexpr,
    WEIGHTS: tl.constexpr,
    BIASES: tl.constexpr,
    GROUP: tl.constexpr,
    CENTERS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, exists = tl.program_id(0).to(tl.int64), tl.arange(0, LANES) < GROUP
    columns = tl.program_id(1) * GROUP + tl.arange(0, LANES)
    values = tl.load(x + row * x_stride + columns, exists, 0.0).to(tl.float32)
    if added is not None:
        values += tl.load(added + row * added_stride + columns, exists, 0.0).to(tl.float32)
        tl.store(total + row * WIDTH + columns, values, exists)
    if CENTERS:
        values = tl.where(exists, values - tl.sum(values) / GROUP, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / GROUP + epsilon)
    if weight is not None:
        values *= tl.load(weight + columns % WEIGHTS, exists)
    if bias is not None:
        values += tl.load(bias + columns % BIASES, exists)
    tl.store(out + row * WIDTH + columns, values, exists)


def gate(x: torch.Tensor, function: str, kind: torch.dtype) -> torch.Tensor:
    width = x.shape[1] // 2
    out = x.new_empty((len(x), width), dtype=kind)
    if len(x):
        grid = (len(x), triton.cdiv(width, _GATE_COLUMNS))
        _gate[grid](x, out, x.stride(0), WIDTH=width, FUNCTION=function, LANES=_GATE_COLUMNS)
    return out


@triton.jit
def _gate(
    x: tl.tensor,
    out: tl.tensor,
    stride: int,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    gates = tl.load(x + row * stride + columns, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(x + row * stride + WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    inner = gates
    if FUNCTION == "gelu_tanh":  # (1 + tanh(z)) / 2 is the sigmoid of 2z.
        inner = 1.5957691216057308 * (gates + 0.044715 * gates * gates * gates)
    tl.store(out + row * WIDTH + columns, gates * tl.sigmoid(inner) * up, columns < WIDTH)


def rotate_and_store(
    projected: Sequence[torch.Tensor],
    rotation: torch.Tensor | None,
    pairs_neighbours: bool,
    cache: torch.Tensor,
    inputs: Inputs,
    group: int,
    kind: torch.dtype,
) -> torch.Tensor:
    """Applies RoPE, stores the keys and values in the cache, and returns the queries."""
    queries, table, extra = projected[0], inputs.table(group), inputs.extra_pages(group)
    kv_heads, size = cache.shape[2], cache.shape[4]
    heads, out = queries.shape[1] // size, queries.new_empty(queries.shape, dtype=kind)
    _rotate_and_store[(len(queries), heads + kv_heads)](
        *projected,
        rotation,
        cache,
        table,
        extra,
        inputs.arrays["sequences"],
        inputs.arrays["places"],
        out,
        *(tensor.stride(0) for tensor in projected),
        cache.stride(0),
        table.stride(0),
        0 if extra is None else extra.shape[1],
        HEADS=heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        ROTATED=0 if rotation is None else rotation.shape[1],
        NEIGHBOURS=pairs_neighbours,
        PAGE=PAGE_TOKENS,
        LANES=triton.next_power_of_2(size),
        num_warps=1,
    )
    return out


@triton.jit
def _rotated(
    head: tl.tensor,
    rotation: tl.tensor,
    row: tl.tensor,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    lanes = tl.arange(0, LANES)
    values = tl.load(head + lanes, lanes < SIZE, 0.0).to(tl.float32)
    if ROTATED > 0:
        if NEIGHBOURS:
            angle, partner, is_first = lanes // 2, lanes ^ 1, lanes % 2 == 0
        else:
            angle, is_first = lanes % (ROTATED // 2), lanes < ROTATED // 2
            partner = tl.where(is_first, lanes + ROTATED // 2, angle)
        turns = lanes < ROTATED
        cosine = tl.load(rotation + row * ROTATED + angle, turns, 1.0)
        sine = tl.load(rotation + row * ROTATED + ROTATED // 2 + angle, turns, 0.0)
        other = tl.load(head + partner, turns, 0.0).to(tl.float32)
        values = values * cosine + tl.where(is_first, -other, other) * sine
    return values


@triton.jit
def _rotate_and_store(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotation: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    extra_pages: tl.tensor,
    sequences: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    page_stride: int,
    table_stride: int,
    extra_count: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    PAGE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, head, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, LANES)
    if head < HEADS:
        given = queries + row * query_stride + head * SIZE
        query = _rotated(given, rotation, row, SIZE, ROTATED, NEIGHBOURS, LANES)
        tl.store(out + (row * HEADS + head) * SIZE + lanes, query, lanes < SIZE)
    else:
        own, place = head - HEADS, tl.load(places + row)
        page = tl.load(table + tl.load(sequences + row) * table_stride + place // PAGE)
        within = (own * PAGE + place % PAGE) * SIZE + lanes
        slot = cache + page.to(tl.int64) * page_stride + within
        key = _rotated(
            keys + row * key_stride + own * SIZE, rotation, row, SIZE, ROTATED, NEIGHBOURS, LANES
        )
        tl.store(slot, key, lanes < SIZE)
        value = tl.load(values + row * value_stride + own * SIZE + lanes, lanes < SIZE)
        tl.store(slot + KV_HEADS * PAGE * SIZE, value.to(tl.float32), lanes < SIZE)
        if extra_pages is not None:
            for index in range(extra_count):
                extra = tl.load(extra_pages + row * extra_count + index)
                copy = cache + extra.to(tl.int64) * page_stride + within
                is_wanted = (lanes < SIZE) & (extra >= 0)
                tl.store(copy, key, is_wanted)
                tl.store(copy + KV_HEADS * PAGE * SIZE, value.to(tl.float32), is_wanted)
