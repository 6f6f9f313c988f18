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

# In native/runtime/device.cpp up to 64 threads divide so much scratch memory among them.
_THREADS_SCRATCH_BYTES = 56 << 20
_DIVIDING_THREADS = 64
_PASS_TOKENS = 96
_GROUP_TOKENS = 32
# A prepared input is largest on AMX, where it is three bfloat16 parts.
_PREPARED_BYTES = 6
# In native/ops/experts.cpp a thread holds a prepared pass, and a group and a token as floats.
_THREAD_BYTES_PER_INPUT = _PREPARED_BYTES * _PASS_TOKENS + 4 * (_GROUP_TOKENS + 1)
# The sampler keeps three 4-byte arrays of the vocabulary's size for each row in progress.
_SAMPLER_BYTES_PER_TOKEN = 12
_UNCACHED_SPAN_TOKENS = 3 * PAGE_TOKENS
# In native/ops/attention.cpp a thread has a slot of query rows, and at least two for results.
# Further slots, within so many bytes, hold partial results that wait to be merged.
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
    # Instructions and the sampler run one at a time, and share their scratch memory.
    sampler = _SAMPLER_BYTES_PER_TOKEN * padded(plan.vocabulary_size)
    buffers, scratch = 0, _for_threads(sampler, threads)
    for name, traced in plan.programs.items():
        rows = dict(zip(("tokens", "outputs"), capacity.rows_of(name, traced), strict=True))
        program = optimize(traced, weights.parts)
        for buffer in set(assign_buffers(program).values()):
            buffers += 4 * buffer.width * rows[buffer.rows]
        for op in program.ops:
            own_rows = rows[op.out.rows]
            scratch = max(
                scratch, scratch_bytes(op, plan.weights, own_rows, threads, plan.cache_format)
            )
        buffers += max((_temporary_bytes(op, rows["tokens"]) for op in program.ops), default=0)
    pages = tuple(map(page_bytes, plan.state))
    own, adapters = layouts_of(plan, weights)
    layers = [sum(map(own.size_of, stacks)) for stacks in expert_stacks(plan)]
    return Footprint(
        own.size + adapters.size,
        buffers + scratch,
        pages,
        experts=sum(layers),
        fewest_experts=max(layers, default=0),  # A prompt's chunk uses all of a layer's.
        shared=own.size if _will_share(own, weights) else 0,
    )


def _will_share(layout: WeightLayout, weights: WeightSource) -> bool:
    may_map = huge_pages.chosen_by_user() != "copy"
    return may_map and packed_cache.is_mapped(weights.description, layout.range_ends)


def _for_threads(each: int, threads: int) -> int:
    """With many threads, an operation makes smaller tasks, or runs fewer of them at once."""
    allowed = _THREADS_SCRATCH_BYTES * max(threads, _DIVIDING_THREADS) // _DIVIDING_THREADS
    return min(threads * each, max(allowed, each))


def scratch_bytes(
    op: Op, weights: WeightSpecs, rows: int, threads: int, cache: CacheFormat = "f16"
) -> int:
    """The most working memory that the operation takes."""
    match op:
        case Linear():
            # A weight whose columns are in another order needs each group of inputs in that order.
            ordered = _for_threads(4 * _GROUP_TOKENS * op.x.width, threads)
            return _PREPARED_BYTES * rows * op.x.width + ordered
        case Attention():
            return _attention_bytes(op, rows, threads, cache)
        case MoE():
            slots, hidden = op.top_k, weights[op.gate_up].rows
        case LoRA():
            ranks = (weights[down].rows for down, _ in filter(None, op.adapters))
            slots, hidden = 1, max(ranks, default=0)
        case _:
            is_rare = op.topic in ("latent", "sparse")
            return _for_threads(_topic_bytes(op, rows), threads) if is_rare else 0
    widest_input = round_up(max(op.x.width, hidden), BLOCK_COLUMNS)
    floats_per_row = widest_input + slots * (hidden + op.out.width)
    own = _THREAD_BYTES_PER_INPUT * widest_input
    return 4 * rows * floats_per_row + _for_threads(own, threads)


def _attention_bytes(op: Attention, rows: int, threads: int, cache: CacheFormat) -> int:
    """It does not depend on the length of the context."""
    if op.queries is None:
        return 0
    style = op.style
    key_dim, value_dim = padded(style.head_size), padded(style.out_size)
    span = PAGE_TOKENS if op.is_cached else _UNCACHED_SPAN_TOKENS
    tokens = 1 if style.mask == "indices" else min(rows, span)
    query_rows, gathered = tokens * op.queries.width // style.head_size // op.kv_heads, 0
    if style.has_records or (cache == "q4" and op.is_cached):
        query_rows = min(query_rows, _MOST_GATHERING_ROWS)
        gathered = _SEGMENT_TOKENS * (2 * (key_dim + value_dim) + 12)
    slot = 4 * max(query_rows, _QUERY_TILE) * (max(key_dim, value_dim) + 16)
    own = gathered + slot + CACHE_LINE * query_rows + max(2 * slot, _WAITING_BYTES)
    return _for_threads(own, threads) + 2 * slot  # Two more slots carry totals between waves.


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
