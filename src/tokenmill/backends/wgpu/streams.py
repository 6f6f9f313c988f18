"""Lowers several residual streams, and the n-gram embeddings that are added to them."""

import numpy as np

from tokenmill.backends.wgpu.builder import OPERATIONS, THREADS, WORK_A_READ, Builder, Launch
from tokenmill.backends.wgpu.products import look_up
from tokenmill.backends.wgpu.recurrent import scan
from tokenmill.backends.wgpu.rows import mix_streams, sum_groups
from tokenmill.ir.ops.mix_streams import MixStreams
from tokenmill.ir.ops.ngram_embed import NGramEmbed
from tokenmill.ir.ops.stream_gate import SMALLEST_SCORE, StreamGate
from tokenmill.ir.ops.stream_weights import StreamWeights


@OPERATIONS.runs(MixStreams)
def _mix_streams(build: Builder, op: MixStreams) -> None:
    mix_streams(build, op.out, op.x, op.weights, op.size)


@OPERATIONS.runs(StreamWeights)
def _stream_weights(build: Builder, op: StreamWeights) -> None:
    floats = build.storage.floats
    launch = Launch(
        sources=["functions", "stream_weights"],
        reads={"logits": op.logits, "scales": floats(op.scales), "bias": floats(op.bias)},
        writes={"out": op.out},
        rows=op.out.rows,
        groups=(1, 1),
        work=WORK_A_READ * THREADS * op.out.width * op.iterations,
        constants={"STREAMS": op.streams, "ONLY_READS": len(op.widths) == 1},
        numbers={"epsilon": float(op.epsilon), "iterations": op.iterations},
        rows_per_group=THREADS,
    )
    build.add(launch)


@OPERATIONS.runs(StreamGate)
def _stream_gate(build: Builder, op: StreamGate) -> None:
    sums = sum_groups(build, build.temporary(op.out.rows, op.out.width), op.queries, op.keys)
    numbers = {"scale": op.size**-0.5, "smallest": SMALLEST_SCORE}
    build.by_value(op.out, {"sums": sums}, sources=["stream_gate"], numbers=numbers)


@OPERATIONS.runs(NGramEmbed)
def _ngram_embed(build: Builder, op: NGramEmbed) -> None:
    constant, orders = build.storage.constant, len(op.multipliers) - 1
    hashes = build.temporary("tokens", 2 * orders, "i32")
    words = np.array(op.multipliers, np.int64).view(np.uint32).reshape(-1, 2)
    scan(
        build,
        op,
        hashes,
        ["wide", "ngram_hashes"],
        reads={"multipliers": constant(words)},
        groups=(1, 1),
        constants={"CELLS": orders},
        numbers={"separator": op.separator},
    )
    starts, sizes = (constant(np.array(own, np.int32)) for own in (op.starts, op.sizes))
    ids = build.by_value(
        build.temporary("tokens", len(op.sizes), "i32"),
        {"hashes": hashes, "starts": starts, "sizes": sizes},
        sources=["ngram_rows"],
        numbers={"heads_per_order": op.heads_per_order},
    )
    first = 0
    for table in op.tables:
        look_up(build, op.out, table, ids, offset=-first)
        first += build.storage.specs[table].rows
