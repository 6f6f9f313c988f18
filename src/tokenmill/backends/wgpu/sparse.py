"""Lowers compressed and sparse attention."""

from tokenmill.backends.wgpu.attention import Cache, attend, store
from tokenmill.backends.wgpu.builder import OPERATIONS, WORK_A_READ, Builder, Launch, groups_for
from tokenmill.backends.wgpu.recurrent import scan
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.ops.block_attention import BlockAttention
from tokenmill.ir.ops.compress import Compress
from tokenmill.ir.ops.indexer import Indexer
from tokenmill.ir.state import KeysAndValues

_MOST_SCORING_GROUPS = 256
_BITS_A_SCORE = 32


def _stored_keys(build: Builder, op: Indexer | BlockAttention) -> Cache:
    cache = Cache.of(build, KeysAndValues(1, op.keys.width, 0), op.slot, op.stride)
    store(build, cache, op.keys)
    return cache


@OPERATIONS.runs(Indexer, "lists_blocks")
def _indexer(build: Builder, op: Indexer) -> None:
    cache = _stored_keys(build, op)
    scores = build.temporary("tokens", groups_for(build.context_window, op.stride))
    scoring = Launch(
        sources=["functions", "pages", "index_scores"],
        reads={"queries": op.queries, "head_weights": op.head_weights, "cache": cache.pages},
        writes={"out": scores},
        rows="tokens",
        groups=(min(groups_for(scores.width), _MOST_SCORING_GROUPS), 1),
        work=WORK_A_READ * op.queries.width / op.stride,
        constants=cache.constants(),
        numbers=cache.numbers() | {"heads": op.queries.width // op.keys.width, "top_k": op.top_k},
        most_places=build.context_window,
    )
    choosing = Launch(
        sources=["functions", "reduce", "index_choice"],
        reads={"scores": scores},
        writes={"out": op.out},
        rows="tokens",
        groups=(1, 1),
        work=WORK_A_READ * _BITS_A_SCORE / op.stride,
        constants={"LISTS_BLOCKS": op.lists_blocks},
        numbers={"stride": op.stride, "top_k": op.top_k, "width": op.out.width},
        most_places=build.context_window,
    )
    build.add(scoring)
    build.add(choosing)


@OPERATIONS.runs(BlockAttention)
def _block_attention(build: Builder, op: BlockAttention) -> None:
    style = AttentionStyle(
        head_size=op.keys.width,
        scale=op.scale,
        mask="causal" if op.places is None else "indices",
        window=op.window,
        sink_logits=op.sink_logits,
    )
    cache = _stored_keys(build, op)
    attend(build, op.out, op.queries, cache, style, op.places, op.earlier, op.is_continued)


@OPERATIONS.runs(Compress)
def _compress(build: Builder, op: Compress) -> None:
    reads = {"x": op.x, "gates": op.gates, "bias": build.storage.floats(op.bias)}
    groups, constants = (groups_for(op.out.width), 1), {"CELLS": 3 * op.halves}
    scan(build, op, op.out, ["compress"], reads, groups, constants, {"stride": op.stride})
