"""What the CPU promises of attention beyond its values, which tests/conformance checks."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tests.support.executors import CACHE_FORMATS, relative_error
from tests.support.random_weights import RandomWeights, plan_of
from tokenmill.backends.cpu import state as cpu_state
from tokenmill.backends.cpu.executor import CpuExecutor
from tokenmill.backends.cpu.footprint import scratch_bytes
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.backends.torch import state as torch_state
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import Batch
from tokenmill.ir.arrays import indices
from tokenmill.ir.ops.attention import Attention, AttentionStyle
from tokenmill.ir.ops.input import Input
from tokenmill.ir.state import PAGE_TOKENS, pages_for
from tokenmill.ir.tracer import Tracer
from tokenmill.native import _native

BEST = _native.supported_instruction_sets()[-1]
DEEPSEEK = AttentionStyle(576, 0.07, value_size=512, values_in_keys=True)
LATENT = AttentionStyle(40, 0.2, value_size=32, values_in_keys=True)
STYLES = {
    "plain": AttentionStyle(72, 0.2),
    "latent": LATENT,
    "latent window": replace(LATENT, window=270, sinks=5),
    "sparse latent": replace(LATENT, mask="indices"),
    "sparse": AttentionStyle(24, 0.2, mask="indices"),
    "chunk": AttentionStyle(24, 0.2, mask="chunk", window=300),
    "sink logits": AttentionStyle(24, 0.2, window=270, sink_logits="sinks"),
}
LISTED = 300


class Layer:
    """One attention with a single KV head, whose inputs are random."""

    def __init__(self, style, heads, threads, rows, length, cache="f16"):
        trace = Tracer()
        widths = {"queries": heads * style.head_size, "keys": style.head_size}
        if not style.values_in_keys:
            widths["values"] = style.out_size
        given = {name: trace.emit(Input(name, width)) for name, width in widths.items()}
        random = np.random.default_rng(0)
        self._inputs = {n: random.standard_normal((rows, w), np.float32) for n, w in widths.items()}
        if style.mask == "indices":
            given["listed"] = trace.emit(Input("listed", LISTED, "i32"))
            self._inputs["listed"] = random.integers(-1, length, (rows, LISTED), np.int32)
        if style.sink_logits:
            trace.weight({style.sink_logits: heads})
        parts = map(given.get, ("queries", "keys", "values"))
        self.op = trace.record(Attention(*parts, 1, style, mask_input=given.get("listed")))
        plan = plan_of(trace, self.op.out).with_cache_format(cache)
        self.device, self._pages = _native.Device(BEST, threads), pages_for(length)
        weights = PackedWeights(plan, RandomWeights(plan))
        self._executor = CpuExecutor(
            self.device, plan, weights, Capacity(rows, rows, (self._pages,))
        )

    def fill_cache(self):
        """Repeats the first few pages, which is far cheaper than computing them all."""
        rows = len(self._inputs["keys"])
        self.run(0, rows)
        for page in range(self._pages):
            source = self._executor.export_page(0, page % (rows // PAGE_TOKENS))
            self._executor.import_page(0, page, source)

    def run(self, start, stop):
        rows = np.arange(start, stop)
        batch = replace(
            Batch.of_rows(np.zeros(len(rows), np.int32)),
            row_starts=indices([0, len(rows)]),
            past_lens=indices([start]),
            block_tables=(indices(range(self._pages))[None],),
            inputs={n: own.take(rows, axis=0, mode="wrap") for n, own in self._inputs.items()},
        )
        return self._executor.forward(batch).copy()


@pytest.mark.parametrize("cache", CACHE_FORMATS)
@pytest.mark.parametrize("name", STYLES)
def test_chunks_and_threads_change_no_bit(name, cache):
    whole = Layer(STYLES[name], 26, 1, 600, 600, cache).run(0, 600)
    layer = Layer(STYLES[name], 26, 3, 600, 600, cache)
    edges = [0, 1, 299, 302, 560, 580, 598, 599, 600]
    chunks = [layer.run(start, stop) for start, stop in pairwise(edges)]
    np.testing.assert_array_equal(np.vstack(chunks), whole)


@pytest.mark.parametrize("cache", ["f16", "q4"])
def test_a_long_context_is_merged_in_waves_within_the_footprint(cache):
    length, results = 40 * 256, []
    for threads in (1, 2):
        layer = Layer(DEEPSEEK, 128, threads, 16, length, cache)
        layer.run(0, 16)
        layer.run(length - 17, length - 16)
        results.append(layer.run(length - 1, length))
    assert relative_error(*results) == 0
    counted = scratch_bytes(layer.op, {}, 16, 2, cache)
    assert counted / 3 < layer.device.scratch_bytes <= counted


def test_one_token_of_latent_attention_is_spread_over_threads():
    layer = Layer(DEEPSEEK, 128, 4, 1, 1)
    layer.run(0, 1)
    assert layer.device.parallel_regions == 2  # It stores the key, and then attends.


@pytest.mark.parametrize("state", [cpu_state, torch_state], ids=["cpu", "torch"])
def test_the_latent_cache_takes_576_values_a_token_and_layer(state):
    group = DEEPSEEK.cache(1)
    group = replace(group, layers=group.layers * 61)
    assert 0 <= state.page_bytes(group) - 61 * PAGE_TOKENS * 576 * 2 <= 1024
