"""What the CPU promises of experts beyond their values, which tests/conformance checks."""

import struct
from dataclasses import replace

import numpy as np
import pytest
import xxhash

from tests.support.executors import relative_error
from tests.support.random_weights import RandomWeights, plan_of
from tokenmill.backends.cpu.executor import CpuExecutor
from tokenmill.backends.cpu.footprint import scratch_bytes
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.backends.reference.backend import ReferenceBackend
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import Batch
from tokenmill.ir.ops.input import Input
from tokenmill.ir.ops.moe import MoE
from tokenmill.ir.ops.router import Router
from tokenmill.ir.tracer import Tracer
from tokenmill.native import _native

BEST = _native.supported_instruction_sets()[-1]
ROWS = 250
CAPACITY = Capacity(ROWS, ROWS, ())


def trace_experts(trace, x, ids, weights, experts, inner):
    gate_up = trace.weight({"gate.{}": inner, "up.{}": inner}, x.width, members=experts)
    down = trace.weight({"down.{}": x.width}, inner, members=experts)
    return trace.emit(MoE(x, ids, weights, gate_up, down))


def mixture(width, inner, experts, top_k):
    """Its result is an output as it is, so that a run holds nothing but router and experts."""
    trace = Tracer()
    x, logits = trace.emit(Input("x", width)), trace.emit(Input("logits", experts))
    router = trace.record(Router(logits, top_k, normalizes=True))
    result = trace_experts(trace, x, router.expert_ids, router.expert_weights, experts, inner)
    return plan_of(trace, result)


def batch_of(**inputs):
    rows = len(inputs["x"])
    return replace(Batch.of_rows(np.zeros(rows, np.int32)), inputs=inputs)


def normal(columns):
    return np.random.default_rng(columns).normal(size=(ROWS, columns)).astype(np.float32)


@pytest.fixture(scope="module")
def qwen3_30b():
    """Qwen3-30B-A3B's 128 experts, of which 8 are chosen, at narrow widths."""
    plan = mixture(64, 32, 128, 8)
    return plan, PackedWeights(plan, RandomWeights(plan, lambda name: ["q8"]))


@pytest.mark.parametrize(("rows", "regions"), [(1, 2), (16, 3), (ROWS, 3)])
def test_router_and_experts_take_at_most_three_parallel_regions(qwen3_30b, rows, regions):
    device = _native.Device(BEST, 4)
    batch = batch_of(x=normal(64)[:rows], logits=normal(128)[:rows])
    # A single output row is copied without the pool.
    CpuExecutor(device, *qwen3_30b, CAPACITY).forward(replace(batch, out_rows=batch.out_rows[:1]))
    assert device.parallel_regions == regions


@pytest.mark.parametrize("quantization", ["q8", "bf16"])
def test_the_footprint_covers_the_scratch_memory(qwen3_30b, quantization):
    plan, _ = qwen3_30b
    weights = PackedWeights(plan, RandomWeights(plan, lambda name: [quantization]))
    device = _native.Device(BEST, 4)
    CpuExecutor(device, plan, weights, CAPACITY).forward(batch_of(x=normal(64), logits=normal(128)))
    counted = max(scratch_bytes(op, plan.weights, ROWS, 4) for op in plan.programs["main"].ops)
    assert counted / 2 < device.scratch_bytes <= counted


def test_each_expert_has_its_own_range_and_checksum_in_the_packed_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path))
    plan = mixture(32, 16, 3, 1)
    weights = PackedWeights(plan, RandomWeights(plan, digest="values"))
    content, header, table = weights.entry.read_bytes(), 64, struct.Struct("<QQ16s")
    ranges = table.iter_unpack(content[header + len(weights.blocks[0]) :][: 6 * table.size])
    experts = weights.layouts[0].matrices.values()
    for (start, end, checksum), (placed,) in zip(ranges, experts, strict=True):
        assert slice(start, end) == placed.place
        assert xxhash.xxh3_128_digest(content[header + start : header + end]) == checksum


def mixed_formats(name):
    expert = int(name.rpartition(".")[2])
    if name.startswith("down"):
        return [["q8"], ["q8+order"], ["f16"], ["q5"], ["f32+order"]][expert]
    return [["q8"], ["q5"], ["q8+order", "q8+order"], ["f16", "q8"], ["q8+order"]][expert]


@pytest.mark.parametrize("inner", [64, 40], ids=["fused gate", "separate gate"])
def test_mixed_experts_give_the_same_bits_in_any_batch_on_any_threads(isa, inner):
    plan = mixture(72, inner, 5, 3)
    source = RandomWeights(plan, mixed_formats)
    weights, x, logits = PackedWeights(plan, source), normal(72), normal(5)

    def run(threads, chunk):
        executor = CpuExecutor(_native.Device(isa, threads), plan, weights, CAPACITY)
        chunks = [slice(start, start + chunk) for start in range(0, ROWS, chunk)]
        batches = (batch_of(x=x[rows], logits=logits[rows]) for rows in chunks)
        return np.vstack([executor.forward(batch).copy() for batch in batches])

    whole = run(1, ROWS)
    expected = ReferenceBackend().load(plan, source, CAPACITY).forward(batch_of(x=x, logits=logits))
    assert relative_error(whole, expected) < 0.04
    for threads, chunk in [(1, 1), (2, 7), (3, ROWS)]:
        np.testing.assert_array_equal(run(threads, chunk), whole)


@pytest.mark.parametrize("expert", [-1, 2])
def test_an_expert_that_does_not_exist_is_refused(expert):
    trace = Tracer()
    x, ids = trace.emit(Input("x", 32)), trace.emit(Input("ids", 1, "i32"))
    plan = plan_of(trace, trace_experts(trace, x, ids, x.split(1, 31)[0], 2, 16))
    weights = PackedWeights(plan, RandomWeights(plan))
    executor = CpuExecutor(_native.Device(BEST, 1), plan, weights, CAPACITY)
    with pytest.raises(ValueError, match=f"expert {expert} is outside 0 to 1"):
        executor.forward(batch_of(x=normal(32)[:1], ids=np.array([[expert]], np.int32)))


def test_calibration_sees_the_inputs_of_each_chosen_expert():
    plan = mixture(32, 16, 3, 1)
    source = RandomWeights(plan)
    x, logits = normal(32)[:3], np.eye(3, dtype=np.float32)[[2, 0, 2]]
    executor = CpuExecutor(_native.Device(BEST, 1), plan, PackedWeights(plan, source), CAPACITY)
    seen = {}
    executor.watch(batch_of(x=x, logits=logits), seen.__setitem__)
    assert set(seen) == {"gate.0+up.0", "down.0", "gate.2+up.2", "down.2"}
    np.testing.assert_array_equal(seen["gate.2+up.2"], x[[0, 2]])
    (matrix,) = source.parts("gate.2+up.2")[0].slabs()
    gate, up = np.hsplit(x[[0, 2]] @ matrix.dequantize().T, 2)
    np.testing.assert_allclose(seen["down.2"], gate / (1 + np.exp(-gate)) * up, atol=1e-5)
