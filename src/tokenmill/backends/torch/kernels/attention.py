"""Paged attention for any mix of prompts and single tokens, under every mask but a tree's.

A program takes some rows of one tile, with the query heads that share a KV head. It visits the
context in blocks at fixed places. Of n splits, split s takes each block whose number is s modulo n.
So a row's sums depend on n, but not on its tile, and an invariant target always has the same n.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.inputs import Inputs
from tokenmill.backends.torch.kernels.cache import LayerCache
from tokenmill.backends.torch.target import Target
from tokenmill.ir.ops.attention import Attention

# With few tiles the context is split, until every multiprocessor has several programs.
_WANTED_PROGRAMS = 512
_MOST_SPLITS = 32
_INVARIANT_SPLITS = 8
# Tiles are launched in rounds, so that the results of their splits stay within so many floats.
_MOST_PART_FLOATS = 1 << 25
_LOG2_E = tl.constexpr(1.4426950408889634)
_NOTHING = tl.constexpr(-1e30)


class Tiles(NamedTuple):
    entries: torch.Tensor
    """[tile, (sequence, first row, count, first place, length of the source)]"""
    rows: int
    """The most that a tile has."""


class Modifiers(NamedTuple):
    """What the style and the mask of an attention need on the device."""

    slopes: torch.Tensor | None
    sink_logits: torch.Tensor | None
    distance_biases: torch.Tensor | None
    """[distance, head], from the furthest back to as far ahead."""
    mask_input: torch.Tensor | None
    """`ends_of_runs` for spans and windows, or indices `without_repeats`, with `tiles_of_rows`."""


def tiles_of_rows(inputs: Inputs, rows: torch.Tensor | slice) -> Tiles:
    """A tile for each of these rows of the batch, whose queries lie one after the other."""
    sequences, places = inputs.arrays["sequences"][rows], inputs.arrays["places"][rows]
    numbers = torch.arange(len(places), dtype=torch.int32, device=places.device)
    sources = inputs.arrays["source_lens"][sequences]
    return Tiles(torch.stack([sequences, numbers, torch.ones_like(places), places, sources], 1), 1)


def ends_of_runs(inputs: Inputs, goes_on: torch.Tensor) -> torch.Tensor:
    """The first and last place of each row's run. `goes_on` marks the rows that do not end one."""
    sequences, places = inputs.arrays["sequences"], inputs.arrays["places"]
    goes_on = goes_on & (sequences == sequences.roll(-1))
    rows = torch.arange(len(places), device=places.device)
    first = rows.masked_fill(goes_on.roll(1), 0).cummax(0).values
    last = rows.masked_fill(goes_on, len(rows) - 1).flip(0).cummin(0).values.flip(0)
    return places[torch.stack([first, last], dim=1)]


def without_repeats(indices: torch.Tensor) -> torch.Tensor:
    """Each row's places in order, with -1 for one that it has listed before."""
    ordered = indices.sort(dim=1).values.to(torch.int32)
    ordered[:, 1:].masked_fill_(ordered[:, 1:] == ordered[:, :-1], -1)
    return ordered


def _lanes_of(size: int) -> tuple[int, int]:
    """A head as two powers of two, so that 576 columns take 512 and 64, and not 1024."""
    whole = max(16, triton.next_power_of_2(size))
    rest = max(16, triton.next_power_of_2(max(1, size - whole // 2)))
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def attend(
    target: Target,
    op: Attention,
    queries: torch.Tensor,
    cache: LayerCache,
    inputs: Inputs,
    tiles: Tiles,
    modifiers: Modifiers,
    kind: torch.dtype,
) -> torch.Tensor:
    style, heads = op.style, op.out.width // op.style.out_size
    out = queries.new_empty((len(queries), op.out.width), dtype=kind)
    if not len(queries):
        return out
    sharing, (main_lanes, rest_lanes) = heads // op.kv_heads, _lanes_of(style.head_size)
    value_lanes = max(16, triton.next_power_of_2(style.out_size))
    widest = max(main_lanes, value_lanes)
    lanes = 64 if widest <= 256 else 16
    if tiles.rows == 1 and not target.is_invariant:
        lanes = min(lanes, max(16, triton.next_power_of_2(sharing)))
    pieces, count = triton.cdiv(tiles.rows * sharing, lanes), len(tiles.entries)
    if cache.table is None:
        splits = 1
    elif target.is_invariant:
        splits = _INVARIANT_SPLITS
    else:
        splits = max(1, min(_MOST_SPLITS, _WANTED_PROGRAMS // (count * pieces * op.kv_heads)))
    tile_parts = tiles.rows * heads * splits if splits > 1 else 0
    at_once = min(count, max(1, _MOST_PART_FLOATS // max(1, tile_parts * style.out_size)))
    masses = queries.new_empty(max(1, at_once * tile_parts), dtype=torch.float32)
    parts = masses.new_empty((len(masses), style.out_size))
    biases, given = modifiers.distance_biases, modifiers.mask_input

    for entries in tiles.entries.split(at_once):
        _attend[(len(entries) * pieces, op.kv_heads, splits)](
            queries,
            *cache[:5],
            entries,
            inputs.arrays["row_starts"],
            inputs.arrays["past_lens"],
            *modifiers,
            out,
            parts,
            masses,
            *cache.page_strides,
            0 if cache.table is None else cache.table.stride(0),
            0 if given is None else given.stride(0),
            tiles.rows,
            float(style.scale),
            HEADS=heads,
            SHARING=sharing,
            SIZE=style.head_size,
            VALUE_SIZE=style.out_size,
            MASK=style.mask,
            WINDOW=style.window or 0,
            SINKS=style.sinks,
            SOFTCAP=style.softcap or 0,
            DISTANCES=0 if biases is None else len(biases),
            LISTED=0 if given is None else given.shape[1],
            PAGE=cache.keys.shape[2],
            LANES=lanes,
            MAIN_LANES=main_lanes,
            REST_LANES=rest_lanes,
            VALUE_LANES=value_lanes,
            PLACES=32 if widest > 128 or (lanes == 64 and cache.key_scales is not None) else 64,
            num_warps=4 if widest <= 128 else 8,
            num_stages=2,
            **target.kernel_options,
        )
        if splits > 1:
            _merge[(len(entries), heads)](
                parts,
                masses,
                entries,
                out,
                tiles.rows,
                splits,
                SIZE=style.out_size,
                SIZE_LANES=value_lanes,
                SPLITS=_INVARIANT_SPLITS if target.is_invariant else _MOST_SPLITS,
            )
    return out


@triton.jit
def _load_heads(
    heads: tl.tensor,
    exists: tl.tensor,
    FIRST: tl.constexpr,
    LANES: tl.constexpr,
    SIZE: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """LANES columns from FIRST, of the heads to which `heads` points."""
    columns = FIRST + tl.arange(0, LANES)[None, :]
    elements = tl.load(heads[:, None] + columns, exists[:, None] & (columns < SIZE), 0)
    if elements.dtype == tl.int8:
        # As the low bits of 1024, which is much quicker than the instruction that converts.
        bits = elements.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480
        elements = bits.to(tl.float16, bitcast=True) - 1152.0
    return elements.to(KIND)


@triton.jit
def _is_seen(
    places: tl.tensor,
    own: tl.tensor,
    last: tl.tensor,
    MASK: tl.constexpr,
    WINDOW: tl.constexpr,
    SINKS: tl.constexpr,
) -> tl.tensor:
    """Whether the queries at the places `own` see `places`, which are causal up to `last`."""
    is_seen = places <= last
    if MASK == "bidirectional" or MASK == "cross":
        is_seen = tl.full(is_seen.shape, True, tl.int1)
    if WINDOW > 0:
        is_near = places >= own // WINDOW * WINDOW if MASK == "chunk" else places > own - WINDOW
        if MASK == "bidirectional":
            is_near &= places - WINDOW < own
        if SINKS > 0:
            is_near |= places < SINKS
        is_seen &= is_near
    return is_seen


@triton.jit(
    do_not_specialize=[
        *("table", "tiles", "row_starts", "past_lens", "mask_input"),
        *("table_stride", "tile_rows"),
    ]
)
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,
    row_starts: tl.tensor,
    past_lens: tl.tensor,
    slopes: tl.tensor,
    sink_logits: tl.tensor,
    distance_biases: tl.tensor,
    mask_input: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    masses: tl.tensor,
    key_page: int,
    value_page: int,
    scale_page: int,
    table_stride: int,
    mask_stride: int,
    tile_rows: int,
    scale: float,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    MASK: tl.constexpr,
    WINDOW: tl.constexpr,
    SINKS: tl.constexpr,
    SOFTCAP: tl.constexpr,
    DISTANCES: tl.constexpr,
    LISTED: tl.constexpr,
    PAGE: tl.constexpr,
    LANES: tl.constexpr,
    MAIN_LANES: tl.constexpr,
    REST_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    pieces = tl.cdiv(tile_rows * SHARING, LANES)
    tile, first_lane = tl.program_id(0) // pieces, tl.program_id(0) % pieces * LANES
    count = tl.load(tiles + 5 * tile + 2)
    if first_lane >= count * SHARING:
        return
    sequence, first_row = tl.load(tiles + 5 * tile), tl.load(tiles + 5 * tile + 1)
    first_place, source = tl.load(tiles + 5 * tile + 3), tl.load(tiles + 5 * tile + 4)
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    lanes = first_lane + tl.arange(0, LANES)
    tokens, heads = lanes // SHARING, kv_head * SHARING + lanes % SHARING
    exists, rows = tokens < count, (first_row + tokens).to(tl.int64)
    kind: tl.constexpr = queries.dtype.element_ty
    own_queries = queries + (rows * HEADS + heads) * SIZE
    query = _load_heads(own_queries, exists, 0, MAIN_LANES, SIZE, kind)
    if REST_LANES > 0:
        query_rest = _load_heads(own_queries, exists, MAIN_LANES, REST_LANES, SIZE, kind)

    # Some row sees each place from `nearest` up to `end`, and the sinks from `lowest` on. Other
    # places may be in pages that another sequence has taken, and are never read.
    earliest = first_place + first_lane // SHARING
    lowest, end = source, first_place + tl.minimum(count, tl.cdiv(first_lane + LANES, SHARING))
    if MASK == "cross":
        lowest, end = 0, source
    elif MASK == "bidirectional":
        new_rows = tl.load(row_starts + sequence + 1) - tl.load(row_starts + sequence)
        lowest, length = 0, tl.load(past_lens + sequence) + new_rows
        if WINDOW > 0:
            length = tl.minimum(length, tl.maximum(end - 1 + tl.minimum(WINDOW, length), SINKS))
        end = length
    if table is None:
        lowest = tl.load(past_lens + sequence)
    nearest = lowest
    if MASK == "chunk":
        nearest = tl.maximum(lowest, earliest // WINDOW * WINDOW)
    elif WINDOW > 0:
        nearest = tl.maximum(lowest, earliest + 1 - WINDOW)
    own = first_place + tokens
    last = own
    if MASK == "spans" or MASK == "windows":
        last = tl.load(mask_input + rows * mask_stride + 1, exists, 0)
        end = tl.max(last) + 1
    if MASK == "windows":
        first = tl.load(mask_input + rows * mask_stride, exists, end)
        nearest = tl.min(first)
    if MASK == "indices":  # The blocks are then those of the list.
        nearest, end = 0, LISTED
    near_block = nearest // PLACES
    sink_visits = tl.cdiv(tl.minimum(near_block, (SINKS + PLACES - 1) // PLACES) - split, splits)
    near_block += (split + splits - near_block % splits) % splits
    visits = sink_visits + tl.cdiv((end + PLACES - 1) // PLACES - near_block, splits)

    # Scores are in units of log(2), since the card's exponential has the base 2.
    highest = tl.full((LANES,), _NOTHING, tl.float32)
    mass = tl.zeros((LANES,), tl.float32)
    if sink_logits is not None:  # The first split counts it, as a place without a value.
        highest = tl.where(split == 0, tl.load(sink_logits + heads) * _LOG2_E, highest)
        mass += tl.where(split == 0, 1.0, 0.0)
    total = tl.zeros((LANES, VALUE_LANES), tl.float32)
    own, last = own[:, None], last[:, None]
    for visit in range(visits):
        block = near_block + (visit - sink_visits) * splits
        if SINKS > 0:
            block = tl.where(visit < sink_visits, split + visit * splits, block)
        places = block * PLACES + tl.arange(0, PLACES)
        is_read = places >= nearest
        if SINKS > 0:
            is_read |= (places >= lowest) & (places < SINKS)
        is_read &= places < end
        if MASK == "indices":
            places = tl.load(
                mask_input + first_row.to(tl.int64) * mask_stride + places, is_read, -1
            )
            is_read = (places >= source) & (places <= first_place)
        if table is None:
            pages = (first_row - first_place + places).to(tl.int64)
        else:
            pages = tl.load(table + sequence * table_stride + places // PAGE, is_read, 0)
            pages = pages.to(tl.int64)
        slots = kv_head * PAGE + (places & (PAGE - 1))

        own_keys = keys + pages * key_page + slots * SIZE
        key = _load_heads(own_keys, is_read, 0, MAIN_LANES, SIZE, kind)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if REST_LANES > 0:
            key_rest = _load_heads(own_keys, is_read, MAIN_LANES, REST_LANES, SIZE, kind)
            scores = tl.dot(query_rest, tl.trans(key_rest), scores, input_precision="ieee")
        if key_scales is not None:
            factors = tl.load(key_scales + pages * scale_page + slots, is_read, 0.0)
            scores *= factors[None, :]
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (scale * 2 / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        if slopes is not None:
            scores += (tl.load(slopes + heads) * _LOG2_E)[:, None] * (places[None, :] - own)
        if distance_biases is not None:
            index = tl.minimum(tl.maximum(places[None, :] - own + DISTANCES // 2, 0), DISTANCES - 1)
            scores += tl.load(distance_biases + index * HEADS + heads[:, None]) * _LOG2_E
        is_seen = _is_seen(places[None, :], own, last, MASK, WINDOW, SINKS)
        if MASK == "windows":
            is_seen &= places[None, :] >= first[:, None]
        scores = tl.where(is_seen & is_read[None, :], scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        highest, mass = higher, mass * fading + tl.sum(weights, 1)

        if values is not None:
            own_values = values + pages * value_page + slots * VALUE_SIZE
            value = _load_heads(own_values, is_read, 0, VALUE_LANES, VALUE_SIZE, kind)
        elif VALUE_LANES == MAIN_LANES:
            value = key
        else:
            value = _load_heads(own_keys, is_read, 0, VALUE_LANES, VALUE_SIZE, kind)
        if value_scales is not None:
            factors = tl.load(value_scales + pages * scale_page + slots, is_read, 0.0)
        if key_scales is not None:  # Times 128, so that small scales survive in half floats.
            weights *= (factors * 128)[None, :]
        total = tl.dot(weights.to(kind), value, total * fading[:, None], input_precision="ieee")

    divisor = tl.where(mass == 0, 1.0, mass)  # A row may see nothing, or nothing of a split.
    total *= ((1.0 if key_scales is None else 1 / 128) / divisor)[:, None]
    columns = tl.arange(0, VALUE_LANES)[None, :]
    if splits == 1:
        results = out + ((rows * HEADS + heads) * VALUE_SIZE)[:, None] + columns
        tl.store(results, total, exists[:, None] & (columns < VALUE_SIZE))
    else:
        part = ((tile * tile_rows + tokens) * HEADS + heads) * splits + split
        is_kept = (exists & (mass != 0))[:, None] & (columns < VALUE_SIZE)
        tl.store(parts + part[:, None] * VALUE_SIZE + columns, total, is_kept)
        tl.store(masses + part, highest + tl.log2(divisor), exists)


@triton.jit(do_not_specialize=["tiles", "tile_rows", "splits"])
def _merge(
    parts: tl.tensor,
    masses: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    tile_rows: int,
    splits: int,
    SIZE: tl.constexpr,
    SIZE_LANES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Merges the parts of a split context. `masses` has the log2 of each part's softmax sum."""
    tile, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    first_row, columns = tl.load(tiles + 5 * tile + 1).to(tl.int64), tl.arange(0, SIZE_LANES)
    # Most tiles of a padded step have one row or none, so a program for each row would be idle.
    for token in range(tl.load(tiles + 5 * tile + 2)):
        own = ((tile * tile_rows + token) * heads + head) * splits + tl.arange(0, SPLITS)
        logarithms = tl.load(masses + own, tl.arange(0, SPLITS) < splits, _NOTHING)
        weights = tl.exp2(logarithms - tl.max(logarithms))
        is_there = (logarithms != _NOTHING)[:, None] & (columns < SIZE)[None, :]
        values = tl.load(parts + own[:, None] * SIZE + columns[None, :], is_there, 0.0)
        merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
        results = out + ((first_row + token) * heads + head) * SIZE + columns
        tl.store(results, merged, columns < SIZE)
