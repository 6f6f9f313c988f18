"""Lowers attention: one kernel stores the keys and values, and one attends under any mask."""

from dataclasses import dataclass
from typing import get_args

import numpy as np

from tokenmill.backends.wgpu.builder import (
    ALL_PLACES,
    OPERATIONS,
    WORK_A_READ,
    Builder,
    Launch,
    Scratch,
    groups_for,
)
from tokenmill.backends.wgpu.shaders import choice
from tokenmill.backends.wgpu.storage import Array
from tokenmill.ir.ops import Slot, Value
from tokenmill.ir.ops.attention import Attention, AttentionStyle, MaskKind
from tokenmill.ir.ops.indexer import Indexer
from tokenmill.ir.state import PAGE_TOKENS, KeysAndValues


def record_words(layer: KeysAndValues) -> int:
    return sum(groups_for(size, 2) for size in layer.stored_sizes)


def page_bytes(layer: KeysAndValues, stride: int = 1) -> int:
    return 4 * layer.heads * groups_for(PAGE_TOKENS, stride) * record_words(layer)


@dataclass(frozen=True)
class Cache:
    """A layer's pages, as pages.wgsl reads them."""

    layer: KeysAndValues
    pages: Array | Scratch
    slot: Slot | None
    stride: int = 1

    @staticmethod
    def of(build: Builder, layer: KeysAndValues, slot: Slot | None, stride: int = 1) -> "Cache":
        pages = build.scratch(page_bytes(layer)) if slot is None else build.pages(slot, "u32")
        return Cache(layer, pages, slot, stride)

    def constants(self) -> dict[str, int | bool]:
        sizes = {"HEAD_SIZE": self.layer.head_size, "STORED_SIZE": self.layer.value_size}
        return sizes | {"IS_CACHED": self.slot is not None}

    def numbers(self) -> dict[str, int | float]:
        group = 0 if self.slot is None else self.slot.group
        return {"kv_heads": self.layer.heads, "stride": self.stride, "state_group": group}


def store(build: Builder, cache: Cache, keys: Value, values: Value | None = None) -> None:
    words = cache.layer.heads * record_words(cache.layer)
    launch = Launch(
        sources=["pages", "store"],
        reads={"keys": keys, "values": values},
        writes={"cache": cache.pages},
        rows="tokens",
        groups=(groups_for(words), 1),
        work=2 * WORK_A_READ * words,
        constants=cache.constants(),
        numbers=cache.numbers(),
    )
    build.add(launch)


def attend(
    build: Builder,
    out: Value,
    queries: Value,
    cache: Cache,
    style: AttentionStyle,
    listed: Value | None = None,
    earlier: Value | None = None,
    is_continued: bool = False,
) -> None:
    """`BlockAttention` explains the last two."""
    storage, heads, bias = build.storage, queries.width // style.head_size, style.distance_bias
    reads = {
        "queries": queries,
        "cache": cache.pages,
        "listed": listed and _without_repeats(build, listed, int(style.mask == "tree")),
        "earlier": earlier,
        "sink_logits": storage.floats(style.sink_logits),
        "slopes": storage.constant(np.array(style.slopes, np.float32)) if style.slopes else None,
        "distance_bias": storage.gathered(bias.weight, heads, bias.buckets) if bias else None,
    }
    numbers = {
        "heads_a_group": heads // cache.layer.heads,
        "scale": float(style.scale),
        "softcap": float(style.softcap or 0),
        "window": style.window or ALL_PLACES,
        "sinks": style.sinks,
        "listed": 0 if listed is None else listed.width,
        "distances": 1 if bias is None else len(bias.buckets),
    }
    constants = {
        **choice("MASK", get_args(MaskKind), style.mask),
        "OUT_SIZE": style.out_size,
        "IS_CONTINUED": is_continued,
    }
    most_places = ALL_PLACES if style.window is None else 2 * style.window + style.sinks
    launch = Launch(
        sources=["functions", "pages", "masks", "reduce", "attention"],
        reads=reads,
        writes={"out": out},
        rows=out.rows,
        groups=(heads, 1),
        work=WORK_A_READ * (queries.width + out.width) / cache.stride,
        constants=cache.constants() | constants,
        numbers=cache.numbers() | numbers,
        most_places=listed.width if listed and style.mask == "indices" else most_places,
    )
    build.add(launch)


def _without_repeats(build: Builder, listed: Value, first: int) -> Value:
    if any(isinstance(op, Indexer) and op.out == listed for op in build.program.ops):
        return listed
    out = build.temporary(listed.rows, listed.width, "i32")
    return build.by_value(
        out, {"x": listed}, sources=["distinct"], numbers={"first": first}, terms=listed.width
    )


@OPERATIONS.runs(
    Attention,
    *(f"{mask}_mask" for mask in get_args(MaskKind) if mask != "causal"),
    *("window", "bidirectional_window", "sinks"),
    *("softcap", "slopes", "distance_bias", "sink_logits"),
    *("value_size", "values_in_keys", "no_cache", "store_only", "shared_cache", "output_rows"),
)
def _attention(build: Builder, op: Attention) -> None:
    (layer,) = op.style.cache(op.kv_heads).layers
    assert isinstance(layer, KeysAndValues)
    cache = Cache.of(build, layer, op.slot)
    if op.keys is not None:
        store(build, cache, op.keys, op.values)
        if op.slot is None or op.style.mask in ("bidirectional", "spans"):
            build.end_stage()
    if op.queries is not None:
        attend(build, op.out, op.queries, cache, op.style, op.mask_input)
