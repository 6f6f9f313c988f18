"""Sparse and latent operations keep within their working memory, however long the context is."""

from dataclasses import replace

import numpy as np
import pytest

from tests.conformance.test_block_keys import sparse_layer
from tests.support.executors import ArrayModel, logits_in_chunks, one_sequence, relative_error
from tokenmill.backends.cpu.executor import CpuExecutor
from tokenmill.backends.cpu.footprint import scratch_bytes
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.backends.torch import plain_attention, sparse
from tokenmill.contracts.backend import Capacity
from tokenmill.ir.ops.attention import Attention, AttentionStyle
from tokenmill.ir.ops.block_attention import BlockAttention
from tokenmill.ir.ops.compress import Compress
from tokenmill.ir.ops.grouped_linear import GroupedLinear
from tokenmill.ir.ops.indexer import Indexer
from tokenmill.ir.state import pages_for
from tokenmill.ir.tracer import Tracer
from tokenmill.native import _native

ROWS, THREADS = 8, 2
OPERATIONS = {
    "indexer": lambda model, x, keys: Indexer(x, keys, None, top_k=2048),
    "block attention": lambda model, x, keys: BlockAttention(
        x, keys, 0.3, window=128, sink_logits=model.weight(np.zeros(4))
    ),
    "compress": lambda model, x, keys: Compress(x, 4),
    "grouped linear": lambda model, x, keys: GroupedLinear(x, model.weight(np.ones((8, 32))), 2),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_footprint_covers_the_scratch_memory_after_half_a_million_tokens(name):
    model, length = ArrayModel(Tracer()), 2**19
    x, keys = model.input(np.ones((ROWS, 80))).split(64, 16)
    op = model.tracer.record(OPERATIONS[name](model, x, keys))
    plan = model.plan(x)
    device = _native.Device(_native.supported_instruction_sets()[-1], THREADS)
    capacity = Capacity(ROWS, ROWS, (1,) * len(plan.state))
    batch = replace(
        one_sequence(range(ROWS), start=length - ROWS),
        block_tables=(np.zeros((1, pages_for(length)), np.int32),),
    )
    CpuExecutor(device, plan, PackedWeights(plan, model), capacity).forward(batch)
    counted = scratch_bytes(op, plan.weights, ROWS, THREADS)
    assert counted / 2 < device.scratch_bytes <= counted


def dense_layer(style):
    model = ArrayModel(Tracer())
    queries, keys, values = model.input(np.random.default_rng(0).normal(size=(90, 32))).split(
        16, 8, 8
    )
    values = None if style.values_in_keys else values
    return model, model.tracer.emit(Attention(queries, keys, values, 1, style))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: dense_layer(AttentionStyle(8, 0.3)),
        lambda: dense_layer(AttentionStyle(8, 0.3, value_size=4, values_in_keys=True)),
        lambda: sparse_layer(90, top_k=5, stride=2),
    ],
    ids=["dense", "latent", "sparse"],
)
def test_plain_torch_widens_a_bounded_part_of_the_cache(layer, monkeypatch):
    sizes, widened = [], plain_attention.widened

    def measured(tensors, index):
        floats = widened(tensors, index)
        sizes.append(floats.numel())
        return floats

    for module in (plain_attention, sparse):
        monkeypatch.setattr(module, "MOST_FLOATS", 160)
        monkeypatch.setattr(module, "widened", measured)
    monkeypatch.setattr(sparse, "_SLAB_KEYS", 20)
    model, result = layer()
    actual, expected = (
        logits_in_chunks(model.load(result, device), range(90), [1, 50])
        for device in ("torch-cpu", "reference")
    )
    assert relative_error(actual, expected) < 1e-5
    assert max(sizes) <= 160
