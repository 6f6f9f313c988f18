"""Paged causal attention for any mix of prompts and single tokens.

A program takes a tile of one sequence's rows, with all the query heads that share a key head.
"""

import torch
import triton
import triton.language as tl

from tokenmill.backends.torch.inputs import Inputs
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.state import PAGE_TOKENS

# With few tiles the context is split, until every multiprocessor has several programs.
_WANTED_PROGRAMS = 512
_MOST_SPLITS = 32
_FEWEST_PLACES_A_SPLIT = 128
_MOST_LANES = 64


def attend(
    op: Attention,
    queries: torch.Tensor,
    cache: torch.Tensor,
    inputs: Inputs,
    slopes: torch.Tensor | None,
    sink_logits: torch.Tensor | None,
    kind: torch.dtype,
) -> torch.Tensor:
    assert op.slot is not None
    style, tiles, table = op.style, inputs.arrays["tiles"], inputs.table(op.slot.group)
    size, heads = style.head_size, op.out.width // style.head_size
    sharing = heads // op.kv_heads
    lanes = min(_MOST_LANES, max(16, triton.next_power_of_2(inputs.tile_rows * sharing)))
    pieces = triton.cdiv(inputs.tile_rows * sharing, lanes)
    longest = min(table.shape[1] * PAGE_TOKENS, style.window or 2**31)
    wanted = _WANTED_PROGRAMS // (len(tiles) * pieces * op.kv_heads)
    splits = max(1, min(_MOST_SPLITS, wanted, longest // _FEWEST_PLACES_A_SPLIT))

    out, parts, masses = queries.new_empty(queries.shape, dtype=kind), None, None
    if splits > 1:
        parts = queries.new_empty((len(queries), heads, splits, size), dtype=torch.float32)
        masses = queries.new_empty((len(queries), heads, splits), dtype=torch.float32)
    size_lanes = max(16, triton.next_power_of_2(size))
    _attend[(len(tiles) * pieces, op.kv_heads, splits)](
        queries,
        cache,
        table,
        tiles,
        slopes,
        sink_logits,
        out if parts is None else parts,
        masses,
        cache.stride(0),
        table.stride(0),
        pieces,
        style.scale,
        KV_HEADS=op.kv_heads,
        SHARING=sharing,
        SIZE=size,
        WINDOW=style.window or 0,
        IS_CHUNKED=style.mask == "chunk",
        SINKS=style.sinks,
        SOFTCAP=style.softcap or 0,
        PAGE=PAGE_TOKENS,
        LANES=lanes,
        SIZE_LANES=size_lanes,
        PLACES=64 if size <= 128 else 32,
        num_stages=2,
    )
    if splits > 1:
        _merge[(len(queries) * heads,)](
            parts, masses, out, splits, SIZE=size, SIZE_LANES=size_lanes, SPLITS=_MOST_SPLITS
        )
    return out


@triton.jit
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,
    slopes: tl.tensor,
    sink_logits: tl.tensor,
    out: tl.tensor,
    masses: tl.tensor,
    page_stride: int,
    table_stride: int,
    pieces: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    SINKS: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PAGE: tl.constexpr,
    LANES: tl.constexpr,
    SIZE_LANES: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) // pieces * 5
    pages = table + tl.load(tile) * table_stride
    count, first, source = tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    lanes = tl.program_id(0) % pieces * LANES + tl.arange(0, LANES)
    tokens, heads = lanes // SHARING, kv_head * SHARING + lanes % SHARING
    own = (tl.load(tile + 1) + tokens).to(tl.int64) * KV_HEADS * SHARING + heads
    columns = tl.arange(0, SIZE_LANES)
    exists = (tokens < count)[:, None] & (columns < SIZE)[None, :]
    query = tl.load(queries + own[:, None] * SIZE + columns[None, :], exists, 0.0)

    # The places to visit are the sinks, and then those from `nearest` on.
    nearest = source
    if IS_CHUNKED:
        nearest = tl.maximum(source, first // WINDOW * WINDOW)
    elif WINDOW > 0:
        nearest = tl.maximum(source, first + 1 - WINDOW)
    sinks = tl.maximum(tl.minimum(nearest, SINKS) - source, 0)
    visits = sinks + first + count - nearest
    share = tl.cdiv(tl.cdiv(visits, splits), PLACES) * PLACES
    stop = tl.minimum((split + 1) * share, visits)

    highest = tl.full((LANES,), -1e30, tl.float32)
    mass = tl.zeros((LANES,), tl.float32)
    if sink_logits is not None:  # The first split counts it, as a place without a value.
        highest = tl.where(split == 0, tl.load(sink_logits + heads), highest)
        mass += tl.where(split == 0, 1.0, 0.0)
    total = tl.zeros((LANES, SIZE_LANES), tl.float32)
    for start in range(split * share, stop, PLACES):
        visit = start + tl.arange(0, PLACES)
        places = tl.where(visit < sinks, source + visit, nearest + visit - sinks)
        page = tl.load(pages + places // PAGE, visit < stop, 0).to(tl.int64)
        slots = cache + page * page_stride + (kv_head * PAGE + places % PAGE) * SIZE
        is_there = (visit < stop)[:, None] & (columns < SIZE)[None, :]
        keys = tl.load(slots[:, None] + columns[None, :], is_there, 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        distances = places[None, :] - (first + tokens)[:, None]
        if slopes is not None:
            scores += tl.load(slopes + heads)[:, None] * distances
        is_seen = (distances <= 0) & (visit < stop)[None, :]
        if IS_CHUNKED:
            chunk_starts = (first + tokens) // WINDOW * WINDOW
            is_seen &= (places[None, :] >= chunk_starts[:, None]) | (places < SINKS)[None, :]
        elif WINDOW > 0:
            is_seen &= (distances > -WINDOW) | (places < SINKS)[None, :]
        scores = tl.where(is_seen, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        values = tl.load(slots[:, None] + KV_HEADS * PAGE * SIZE + columns[None, :], is_there, 0.0)
        total = tl.dot(
            weights.to(query.dtype),
            values.to(query.dtype),
            total * fading[:, None],
            input_precision="ieee",
        )
        highest, mass = higher, mass * fading + tl.sum(weights, 1)

    own = own * splits + split
    divisor = tl.where(mass == 0, 1.0, mass)  # A split may hold nothing that a row sees.
    tl.store(out + own[:, None] * SIZE + columns[None, :], total / divisor[:, None], exists)
    if masses is not None:
        tl.store(masses + own, highest + tl.log(divisor), tokens < count)


@triton.jit
def _merge(
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    splits: int,
    SIZE: tl.constexpr,
    SIZE_LANES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Merges the parts of a split context. `masses` has the log of each part's softmax sum."""
    own, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE_LANES)
    indices, exists = own * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    logarithms = tl.load(masses + indices, exists, float("-inf"))
    weights = tl.exp(logarithms - tl.max(logarithms))
    is_there = exists[:, None] & (columns < SIZE)[None, :]
    values = tl.load(parts + indices[:, None] * SIZE + columns[None, :], is_there, 0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + own * SIZE + columns, merged, columns < SIZE)
