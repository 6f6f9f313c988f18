"""Cases of compressed and sparse attention, and of several residual streams."""

import numpy as np

from tests.conformance.cases import Trial, case, chunks
from tests.support.executors import CACHE_FORMATS
from tokenmill.ir.arrays import indices
from tokenmill.ir.ops.attention import Attention, AttentionStyle
from tokenmill.ir.ops.block_attention import BlockAttention
from tokenmill.ir.ops.compress import Compress
from tokenmill.ir.ops.indexer import Indexer
from tokenmill.ir.ops.mix_streams import MixStreams
from tokenmill.ir.ops.ngram_embed import NGramEmbed
from tokenmill.ir.ops.rotation import Rotation
from tokenmill.ir.ops.stream_gate import StreamGate
from tokenmill.ir.ops.stream_weights import StreamWeights


def indexer(model, random, rows, has_weights=True, **fields):
    """Small whole numbers give exact scores in any order of summing, with many ties."""
    queries, keys, weights = model.input(random.integers(-2, 3, (rows, 83))).split(60, 20, 3)
    return model.tracer.emit(Indexer(queries, keys, weights if has_weights else None, **fields))


@case(Indexer, stride=[1, 3], lists_blocks=[False, True])
def for_sparse_attention(model, random, stride, lists_blocks):
    places = indexer(
        model, random, 90, not lists_blocks, top_k=7, stride=stride, lists_blocks=lists_blocks
    )
    parts = model.input(random.normal(size=(90, 80))).split(40, 20, 20)
    style = AttentionStyle(20, 0.2, "indices")
    attended = model.tracer.emit(Attention(*parts, 1, style, mask_input=places))
    result = model.tracer.add(attended, parts[0])  # The first rows see nothing.
    return Trial(result, chunks(90, [1, 3, 20, 21, 89]), tolerance=1e-5)


@case(BlockAttention, stride=[1, 4, 24], cache=CACHE_FORMATS)
def after_a_window(model, random, stride, cache):
    """It has more heads and more keys than one tile of the CPU's kernel."""
    queries, near, far = model.input(random.normal(size=(90, 400))).split(360, 20, 20)
    sinks = model.weight(random.normal(size=18))
    earlier = model.tracer.emit(
        BlockAttention(queries, near, 0.3, window=37, sink_logits=sinks, is_continued=True)
    )
    result = model.tracer.emit(BlockAttention(queries, far, 0.3, stride, earlier=earlier))
    return Trial(result, chunks(90, [1, 3, 20, 21, 89]), tolerance=1e-5, cache=cache)


@case(BlockAttention)
def on_chosen_blocks(model, random):
    places = indexer(model, random, 90, top_k=5, stride=4)
    queries, keys = model.input(random.normal(size=(90, 60))).split(40, 20)
    sinks = model.weight(random.normal(size=2))
    attended = model.tracer.emit(BlockAttention(queries, keys, 0.3, 4, None, places, sinks))
    result = model.tracer.add(attended, queries)  # The first rows see nothing.
    return Trial(result, chunks(90, [1, 3, 20, 21, 89]), tolerance=1e-5)


@case(Compress, kind=["mean", "gated", "overlapping"])
def blocks(model, random, kind):
    x, gates = model.input(random.normal(size=(30, 76))).split(38, 38)
    op = Compress(x, 3)
    if kind != "mean":
        op = Compress(x, 5, gates, model.weight(random.normal(size=(5, 38))), kind == "overlapping")
    return Trial(model.tracer.emit(op), chunks(30, [1, 3, 20, 21]))


@case(Rotation)
def with_an_offset(model, random):
    model.input(np.zeros((9, 4)))
    return Trial(model.tracer.emit(Rotation((1, -0.3, 0.1), 1.2, offset=-3)), chunks(9))


@case(MixStreams, streams=[(1, 3), (3, 1), (3, 2)], has_weights=[False, True])
def weighted(model, random, streams, has_weights):
    inputs, outputs = streams
    x = model.input(random.normal(size=(9, inputs * 37)))
    weights = model.input(random.normal(size=(9, inputs * outputs))) if has_weights else None
    return Trial(model.tracer.emit(MixStreams(x, 37, outputs, weights)), chunks(9))


@case(StreamWeights, parts=[1, 3])
def of_three_streams(model, random, parts):
    width = 3 if parts == 1 else 15
    scales, bias = (model.weight(random.normal(size=size)) for size in (parts, width))
    logits = model.input(3 * random.normal(size=(9, width)))
    return Trial(model.tracer.emit(StreamWeights(logits, 3, scales, bias, 0.01, 3)), chunks(9))


@case(StreamGate)
def of_large_and_small_scores(model, random):
    sizes = np.array([0, 1e-4, 1e-2, 1, 1, 1, 3, 10])[:, None]
    queries, keys = model.input(sizes * random.normal(size=(8, 222))).split(111, 111)
    return Trial(model.tracer.emit(StreamGate(queries, keys, 37)), chunks(8))


@case(NGramEmbed, format=["f32", "q8"])
def from_shards(model, random, format):
    tables = tuple(model.weight(random.normal(size=(rows, 32)), format) for rows in (23, 23, 20))
    multipliers = tuple(random.integers(2**56, 2**57, 3).tolist())
    embed = NGramEmbed(tables, multipliers, (0, 11, 24, 41), (11, 13, 17, 23), separator=3)
    tokens = indices(random.integers(0, 7, 30))
    return Trial(model.tracer.emit(embed), chunks(30, [1, 3, 20, 21], tokens=tokens), 2e-7)
