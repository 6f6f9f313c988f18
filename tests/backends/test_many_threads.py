"""With 64 threads, operations give the same bits as with one, in bounded scratch memory."""

import os

import numpy as np
import pytest

from tests.backends.test_cpu_attention import BEST, DEEPSEEK, Layer
from tests.backends.test_cpu_experts import batch_of, mixture
from tests.support.executors import ArrayModel, one_sequence
from tests.support.random_weights import RandomWeights, plan_of
from tokenmill.backends.cpu.executor import CpuExecutor
from tokenmill.backends.cpu.footprint import footprint, scratch_bytes
from tokenmill.backends.cpu.running import native_sampling
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.sampling import ADJUSTMENT, ROW_PARAMS, SamplingMetadata
from tokenmill.ir.ops.attention import AttentionStyle
from tokenmill.ir.ops.grouped_linear import GroupedLinear
from tokenmill.ir.ops.indexer import Indexer
from tokenmill.ir.ops.input import Input
from tokenmill.ir.tracer import Tracer
from tokenmill.native import _native

MANY = 64
# The threads' stacks need the rest of the 64 MB that the docs promise.
MOST_ADDED_BYTES = 60_000_000


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("style", "heads", "cache"),
    [
        (DEEPSEEK, 32, "f16"),
        (AttentionStyle(64, 0.1), 71, "q16"),
        (AttentionStyle(2048, 0.02), 2, "q4"),
    ],
    ids=["DeepSeek", "Falcon", "heads too large for all threads"],
)
def test_attention(style, heads, cache):
    length, results, used = 3000, [], []
    for threads in (1, MANY):
        layer = Layer(style, heads, threads, 48, length, cache)
        layer.fill_cache()
        results.append([layer.run(length - rows, length) for rows in (1, 48)])
        used.append(layer.device.scratch_bytes)
    for alone, together in zip(*results, strict=True):
        np.testing.assert_array_equal(together, alone)
    assert MOST_ADDED_BYTES / 2 < used[1] - used[0] < MOST_ADDED_BYTES
    assert used[1] <= scratch_bytes(layer.op, {}, 48, MANY, cache)


def experts():
    plan = mixture(14336, 32, 2, 2)
    return plan, "q8", {"x": normal(96, 14336), "logits": normal(96, 2)}


def one_product(emit, width, kind, rows):
    trace = Tracer()
    result = emit(trace, trace.emit(Input("x", width)))
    return plan_of(trace, result), kind, {"x": normal(rows, width)}


def ordered_linear():
    def emit(trace, x):
        return trace.linear(x, trace.weight({"w": 32}, x.width))

    return one_product(emit, 65536, "q8+order", 24)


def grouped_linear():
    def emit(trace, x):
        return trace.emit(GroupedLinear(x, trace.weight({"w": 128}, x.width // 2), 2))

    return one_product(emit, 8192, "q8", 96)


@pytest.mark.parametrize("make", [experts, ordered_linear, grouped_linear])
def test_products(make):
    plan, kind, inputs = make()
    source, rows = RandomWeights(plan, lambda name: [kind]), len(inputs["x"])
    weights, capacity = PackedWeights(plan, source), Capacity(rows, rows, ())
    one, many = devices = [_native.Device(BEST, threads) for threads in (1, MANY)]
    results = [
        CpuExecutor(device, plan, weights, capacity).forward(batch_of(**inputs))
        for device in devices
    ]
    np.testing.assert_array_equal(*results)
    added = many.scratch_bytes - one.scratch_bytes
    assert MOST_ADDED_BYTES / 2 < added < MOST_ADDED_BYTES
    few, counted = (footprint(plan, source, capacity, threads).buffers for threads in (1, MANY))
    assert counted - few < MOST_ADDED_BYTES
    ops = plan.programs["main"].ops
    assert many.scratch_bytes <= max(scratch_bytes(op, plan.weights, rows, MANY) for op in ops)


def test_the_indexer_after_half_a_million_tokens():
    model, length, rows = ArrayModel(Tracer()), 2**19, 32
    x, keys = model.input(normal(rows, 32)).split(16, 16)
    op = model.tracer.record(Indexer(x, keys, None, top_k=64))
    plan, device = model.plan(x), _native.Device(BEST, MANY)
    batch = one_sequence(range(rows), start=length - rows)
    # All of the context lies in one page. The new rows have their own, since threads write them.
    batch.block_tables[0][:] = 0
    batch.block_tables[0][0, -2:] = 1, 2
    CpuExecutor(device, plan, PackedWeights(plan, model), Capacity(rows, rows, (3,))).forward(batch)
    assert device.scratch_bytes <= scratch_bytes(op, plan.weights, rows, MANY) < MOST_ADDED_BYTES


def test_sampling_from_a_vocabulary_of_gemmas_size():
    logits, params = normal(MANY, 262144), np.zeros(MANY, ROW_PARAMS)
    params["seed"], params["given_token"] = range(MANY), -1
    params["temperature"], params["top_p"], params["top_k"] = 1, 1, 40
    sampling, results = SamplingMetadata(params, np.zeros(0, ADJUSTMENT)), []
    for threads in (1, MANY):
        device, result = _native.Device(BEST, threads), sampling.empty_result()
        native_sampling(_native.Sampler(device), logits, sampling, result).run()
        results.append(result)
    np.testing.assert_array_equal(*results)
    assert MOST_ADDED_BYTES / 2 < device.scratch_bytes < MOST_ADDED_BYTES


@pytest.mark.parametrize(("threads", "tasks"), [(64, 3), (130, 70), (70, 150)])
def test_each_task_runs_once_and_workers_look_only_where_tasks_are_left(threads, tasks):
    """Looking into every share would take `threads - 1` attempts for each worker that wakes."""
    words = np.repeat(np.arange(1, tasks + 1, dtype=np.uint32) ** 3, 2**18)
    words[:: 2**18] += 1
    device, regions = _native.Device(BEST, threads), 10
    expected = _native.Device(BEST, 1).read_memory(words.view(np.uint8))
    assert {device.read_memory(words.view(np.uint8)) for _ in range(regions)} == {expected}
    # All the workers that run at once may find the same share open.
    at_once = min(threads, len(os.sched_getaffinity(0)))
    assert device.steal_attempts <= 2 * at_once * regions * tasks
