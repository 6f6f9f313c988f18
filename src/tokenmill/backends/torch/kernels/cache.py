"""Applies RoPE, and stores keys and values in the KV cache, in one launch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.inputs import Inputs
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.ops.rope import Rope


class LayerCache(NamedTuple):
    """Each tensor is [page, head, place, size], and a scale has the size 1."""

    keys: torch.Tensor
    values: torch.Tensor | None
    """None where a value is the start of its key."""
    key_scales: torch.Tensor | None = None
    value_scales: torch.Tensor | None = None
    table: torch.Tensor | None = None
    """Without a block table, page n has one place, which holds row n of the batch."""
    extra_pages: torch.Tensor | None = None

    @staticmethod
    def of(layer: Sequence[torch.Tensor], inputs: Inputs, group: int) -> "LayerCache":
        """`layer` is one of `StatePages`."""
        halves: list[torch.Tensor | None] = [half for piece in layer for half in piece.unbind(1)]
        count = len(halves) // 2 if layer[0].dtype == torch.int8 else len(halves)
        values = halves[1] if count == 2 else None
        key_scales, value_scales, *_ = *halves[count:], None, None
        table, extra_pages = inputs.table(group), inputs.extra_pages(group)
        return LayerCache(layer[0][:, 0], values, key_scales, value_scales, table, extra_pages)

    @staticmethod
    def temporary(op: Attention, rows: int, device: torch.device) -> "LayerCache":
        def of_size(size: int) -> torch.Tensor:
            return torch.empty((rows, op.kv_heads, 1, size), dtype=torch.float16, device=device)

        values = None if op.values is None else of_size(op.style.out_size)
        return LayerCache(of_size(op.style.head_size), values)

    @property
    def page_strides(self) -> tuple[int, int, int]:
        """Of the keys, the values and the scales."""
        values = self.keys if self.values is None else self.values
        scale_stride = 0 if self.key_scales is None else self.key_scales.stride(0)
        return self.keys.stride(0), values.stride(0), scale_stride


def rotate_and_store(
    given: tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None],
    size: int,
    rope: tuple[Rope, torch.Tensor] | None,
    cache: LayerCache | None,
    inputs: Inputs,
    kind: torch.dtype,
) -> torch.Tensor | None:
    """Of the given queries, keys and values, it returns the first, rotated and of the type `kind`.

    `rope` comes with its rotation.
    """
    queries, _, values = given
    heads, kv_heads = (0 if x is None else x.shape[1] // size for x in given[:2])
    rows = max(len(x) for x in given if x is not None)
    out = None if queries is None else queries.new_empty(queries.shape, dtype=kind)
    value_size = 0 if values is None else values.shape[1] // kv_heads
    table, extra = (None, None) if cache is None else (cache.table, cache.extra_pages)
    if rows:
        _rotate_and_store[(rows, heads + kv_heads)](
            *given,
            None if rope is None else rope[1],
            out,
            *((None,) * 4 if cache is None else cache[:4]),
            table,
            extra,
            inputs.arrays["sequences"],
            inputs.arrays["places"],
            *(0 if x is None else x.stride(0) for x in given),
            0 if rope is None else rope[1].stride(0),
            *((0, 0, 0) if cache is None else cache.page_strides),
            0 if table is None else table.stride(0),
            0 if extra is None else extra.shape[1],
            HEADS=heads,
            SIZE=size,
            VALUE_SIZE=value_size,
            ROTATED=0 if rope is None else rope[0].rotation.width,
            OFFSET=0 if rope is None else rope[0].offset,
            NEIGHBOURS=rope is not None and rope[0].pairs_neighbours,
            PAGE=1 if cache is None else cache.keys.shape[2],
            LANES=triton.next_power_of_2(max(size, value_size)),
            num_warps=1 if size <= 256 else 4,
        )
    return out


@triton.jit
def _rotated(
    head: tl.tensor,
    rotation: tl.tensor,
    rotation_start: tl.tensor,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    OFFSET: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    lanes = tl.arange(0, LANES)
    values = tl.load(head + lanes, lanes < SIZE, 0.0).to(tl.float32)
    if ROTATED > 0:
        turns = (lanes >= OFFSET) & (lanes < OFFSET + ROTATED)
        own = tl.maximum(lanes - OFFSET, 0)
        if NEIGHBOURS:
            angle, partner, is_first = own // 2, own ^ 1, own % 2 == 0
        else:
            angle, is_first = own % (ROTATED // 2), own < ROTATED // 2
            partner = tl.where(is_first, own + ROTATED // 2, angle)
        cosine = tl.load(rotation + rotation_start + angle, turns, 1.0)
        sine = tl.load(rotation + rotation_start + ROTATED // 2 + angle, turns, 0.0)
        other = tl.load(head + OFFSET + partner, turns, 0.0).to(tl.float32)
        values = values * cosine + tl.where(is_first, -other, other) * sine
    return values


@triton.jit
def _store(
    head: tl.tensor,
    elements: tl.tensor,
    scales: tl.tensor,
    page: tl.tensor,
    slot: tl.tensor,
    page_stride: int,
    scale_stride: int,
    SIZE: tl.constexpr,
) -> None:
    """A negative page stores nothing."""
    lanes, page = tl.arange(0, head.shape[0]), page.to(tl.int64)
    if scales is not None:
        largest = tl.max(tl.abs(head))
        factor = tl.where(largest > 1e-30, tl.div_rn(127.0, tl.maximum(largest, 1e-30)), 0.0)
        head = (head * factor + 12582912.0) - 12582912.0  # At 1.5 * 2**23, floats are integers.
        tl.store(scales + page * scale_stride + slot, tl.div_rn(largest, 127.0), page >= 0)
    places = elements + page * page_stride + slot * SIZE + lanes
    tl.store(places, head, (lanes < SIZE) & (page >= 0))


@triton.jit(
    do_not_specialize=["table", "extra_pages", "sequences", "places", "table_stride", "extra_count"]
)
def _rotate_and_store(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotation: tl.tensor,
    out: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    table: tl.tensor,
    extra_pages: tl.tensor,
    sequences: tl.tensor,
    places: tl.tensor,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    rotation_stride: int,
    key_page: int,
    value_page: int,
    scale_page: int,
    table_stride: int,
    extra_count: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    OFFSET: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    PAGE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, head, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, LANES)
    angles = row * rotation_stride
    if head < HEADS:
        if queries is not None:
            given = queries + row * query_stride + head * SIZE
            query = _rotated(given, rotation, angles, SIZE, ROTATED, OFFSET, NEIGHBOURS, LANES)
            tl.store(out + (row * HEADS + head) * SIZE + lanes, query, lanes < SIZE)
    elif keys is not None:
        own, place, page = head - HEADS, tl.load(places + row), row
        if table is not None:
            pages = table + tl.load(sequences + row) * table_stride
            page = tl.load(pages + place // PAGE, place >= 0, -1)
        slot = own * PAGE + tl.maximum(place, 0) % PAGE
        given = keys + row * key_stride + own * SIZE
        key = _rotated(given, rotation, angles, SIZE, ROTATED, OFFSET, NEIGHBOURS, LANES)
        if values is not None:
            given_value = values + row * value_stride + own * VALUE_SIZE + lanes
            value = tl.load(given_value, lanes < VALUE_SIZE, 0.0).to(tl.float32)
        for index in range(extra_count + 1):
            _store(key, cached_keys, key_scales, page, slot, key_page, scale_page, SIZE)
            if values is not None:
                _store(
                    value,
                    cached_values,
                    value_scales,
                    page,
                    slot,
                    value_page,
                    scale_page,
                    VALUE_SIZE,
                )
            if extra_pages is not None:
                page = tl.load(extra_pages + row * extra_count + index, index < extra_count, -1)
