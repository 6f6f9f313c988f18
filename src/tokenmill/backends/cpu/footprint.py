"""The memory that a plan will take on the CPU, computed without loading it."""

from tokenmill.backends.cpu import huge_pages, packed_cache
from tokenmill.backends.cpu.lowering import optimize
from tokenmill.backends.cpu.memory import CACHE_LINE, round_up
from tokenmill.backends.cpu.packing import BLOCK_COLUMNS
from tokenmill.backends.cpu.state import padded, page_bytes
from tokenmill.backends.cpu.weights import WeightLayout, expert_stacks, layouts_of
from tokenmill.contracts.backend import Capacity, Footprint, WeightSource
from tokenmill.ir.ops import Op
from tokenmill.ir.ops.attention import Attention
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.lora import LoRA
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.passes import assign_buffers
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.state import PAGE_TOKENS, CacheFormat, pages_for
from tokenmill.ir.weights import WeightSpecs

_PASS_TOKENS = 96
# A prepared input is largest on AMX, where it is three bfloat16 parts.
_PREPARED_BYTES = 6
# In native/ops/experts.cpp a thread holds a prepared pass, and a group and a token as floats.
_THREAD_BYTES_PER_INPUT = _PREPARED_BYTES * _PASS_TOKENS + 4 * (32 + 1)
# The sampler keeps three 4-byte arrays of the vocabulary's size on each thread.
_SAMPLER_BYTES_PER_TOKEN = 12
# In native/ops/attention.cpp a thread has four slots of query rows, and the totals of up to eight
# tasks. Further slots, within so many bytes, hold partial results that wait to be merged.
_SLOTS_PER_THREAD = 4 + 8
_WAITING_BYTES = 2 << 20
_MOST_GATHERING_ROWS = 192
_SEGMENT_TOKENS = 256
_QUERY_TILE = 6
# In native/ops/sparse.cpp a thread widens so many keys at once, and so many scores wait for it.
_TILE_KEYS = 32
_INDEXER_SCORES = 1 << 19


def footprint(
    plan: ModelPlan, weights: WeightSource, capacity: Capacity, threads: int
) -> Footprint:
    buffers = _SAMPLER_BYTES_PER_TOKEN * threads * plan.vocabulary_size
    for name, traced in plan.programs.items():
        rows = dict(zip(("tokens", "outputs"), capacity.rows_of(name), strict=True))
        program = optimize(traced, weights.parts)
        for buffer in set(assign_buffers(program).values()):
            buffers += 4 * buffer.width * rows[buffer.rows]
        # Instructions run one at a time, and share their scratch memory.
        scratch = (
            scratch_bytes(op, plan.weights, rows[op.out.rows], threads, plan.cache_format)
            for op in program.ops
        )
        buffers += max(scratch, default=0)
        buffers += max((_temporary_bytes(op, rows["tokens"]) for op in program.ops), default=0)
    pages = tuple(map(page_bytes, plan.state))
    own, adapters = layouts_of(plan, weights)
    layers = [sum(map(own.size_of, stacks)) for stacks in expert_stacks(plan)]
    return Footprint(
        own.size + adapters.size,
        buffers,
        pages,
        experts=sum(layers),
        fewest_experts=max(layers, default=0),  # A prompt's chunk uses all of a layer's.
        shared=own.size if _will_share(own, weights) else 0,
    )


def _will_share(layout: WeightLayout, weights: WeightSource) -> bool:
    may_map = huge_pages.chosen_by_user() != "copy"
    return may_map and packed_cache.is_mapped(weights.description, layout.range_ends)


def scratch_bytes(
    op: Op, weights: WeightSpecs, rows: int, threads: int, cache: CacheFormat = "f16"
) -> int:
    """The most working memory that the operation takes."""
    match op:
        case Linear():
            return _PREPARED_BYTES * rows * op.x.width
        case Attention():
            return threads * _attention_bytes(op, rows, cache)
        case MoE():
            slots, hidden = op.top_k, weights[op.gate_up].rows
        case LoRA():
            ranks = (weights[down].rows for down, _ in filter(None, op.adapters))
            slots, hidden = 1, max(ranks, default=0)
        case _:
            return threads * _topic_bytes(op, rows) if op.topic in ("latent", "sparse") else 0
    widest_input = round_up(max(op.x.width, hidden), BLOCK_COLUMNS)
    floats_per_row = widest_input + slots * (hidden + op.out.width)
    return 4 * rows * floats_per_row + threads * _THREAD_BYTES_PER_INPUT * widest_input


def _attention_bytes(op: Attention, rows: int, cache: CacheFormat) -> int:
    """Of one thread. It does not depend on the length of the context."""
    if op.queries is None:
        return 0
    style = op.style
    key_dim, value_dim = padded(style.head_size), padded(style.out_size)
    tokens = 1 if style.mask == "indices" else min(rows, PAGE_TOKENS)
    query_rows, gathered = tokens * op.queries.width // style.head_size // op.kv_heads, 0
    if style.has_records or (cache == "q4" and op.is_cached):
        query_rows = min(query_rows, _MOST_GATHERING_ROWS)
        gathered = _SEGMENT_TOKENS * (2 * (key_dim + value_dim) + 12)
    slot = 4 * max(query_rows, _QUERY_TILE) * (max(key_dim, value_dim) + 16)
    return gathered + _SLOTS_PER_THREAD * slot + max(slot, _WAITING_BYTES)


def _topic_bytes(op: Op, rows: int) -> int:
    """Of one thread, for the operations that most starts never import."""
    from tokenmill.ir.ops.block_attention import BlockAttention
    from tokenmill.ir.ops.compress import Compress
    from tokenmill.ir.ops.grouped_linear import GroupedLinear
    from tokenmill.ir.ops.indexer import Indexer

    match op:
        case GroupedLinear():  # A pass of inputs, both as floats and prepared.
            columns = round_up(op.x.width // op.groups, BLOCK_COLUMNS)
            floats = (4 + _PREPARED_BYTES) * min(rows, _PASS_TOKENS) * columns // 4
        case Indexer():
            heads = padded(op.queries.width // op.keys.width)
            tiles = (padded(op.keys.width) + _TILE_KEYS) * (heads + _TILE_KEYS)
            floats = max(tiles, 2 * op.top_k) + _INDEXER_SCORES
        case BlockAttention():  # A tile of keys, and the queries and sums of half as many heads.
            floats = 2 * _TILE_KEYS * padded(op.keys.width)
        case Compress():
            floats = op.x.width
        case _:
            return 0
    return 4 * floats + 2 * CACHE_LINE


def _temporary_bytes(op: Op, rows: int) -> int:
    """What attention holds beside the scratch: its sorted indices, and a cache for one batch."""
    if not isinstance(op, Attention):
        return 0
    indices = 0 if op.mask_input is None else 4 * rows * op.mask_input.width
    if op.is_cached:
        return indices
    # Each input starts a page. This allows for inputs of half a page.
    return indices + 2 * pages_for(rows) * page_bytes(op.style.cache(op.kv_heads))
