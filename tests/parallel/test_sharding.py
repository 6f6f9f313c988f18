"""Shards of plans, run as threads that meet over real sockets."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.conformance.cases import attention, chunks, experts, mixture
from tests.support.executors import ArrayModel, relative_error, roomy
from tests.support.formats import FORMATS, random_matrix
from tests.support.ranks import groups_of
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.cpu.executor import CpuExecutor
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.backends.reference.backend import ReferenceBackend
from tokenmill.ir.adapters import AdapterShape, Target, with_adapters
from tokenmill.ir.arrays import indices
from tokenmill.ir.ops import Program
from tokenmill.ir.ops.all_gather import AllGather
from tokenmill.ir.ops.all_reduce import AllReduce
from tokenmill.ir.ops.linear import Linear
from tokenmill.ir.ops.router import Router
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.tracer import Tracer
from tokenmill.loaders.adapted import AdaptedWeights
from tokenmill.loading.checkpoints import open_model
from tokenmill.native import _native
from tokenmill.parallel.sharding import shard_of
from tokenmill.system import host

TOKENS = list(range(5, 30))


def run_tokens(executor, cuts=()):
    """With the first adapter, if the plan has any."""
    batches = chunks(len(TOKENS), cuts, tokens=indices(TOKENS), adapters=indices([0] * len(TOKENS)))
    return np.vstack([executor.forward(batch).copy() for batch in batches])


def load_rank(plan, weights, group):
    device = _native.Device(_native.supported_instruction_sets()[-1], 1)
    return CpuExecutor(device, plan, PackedWeights(plan, weights), roomy(plan), group)


def sharded_logits(plan, weights, size, share_host=True):
    """Also returns how many exchanges a step has."""
    shards = [shard_of(plan, weights, rank, size) for rank in range(size)]
    groups = groups_of(size, share_host)

    def run(shard, group):
        return run_tokens(load_rank(shard.plan, shard.weights, group), [20, 21])

    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(run, shards, groups))
    for group in groups:
        group.close()
    return results[0], sum(
        isinstance(op, AllReduce | AllGather) for op in shards[0].plan.programs["main"].ops
    )


def whole_logits(plan, weights, backend=None):
    return run_tokens((backend or CpuBackend(1)).load(plan, weights, roomy(plan)))


@pytest.mark.parametrize(
    ("name", "size", "exchanges"),
    [
        ("llama", 2, 6),
        ("llama", 3, 6),
        ("gemma2", 2, 6),
        ("gpt2", 3, 6),
        ("gpt_bigcode", 2, 6),
        ("bloom", 3, 6),
        ("phi2", 2, 6),
        ("qwen3", 2, 6),
        ("stablelm", 2, 6),
        ("olmo2", 2, 4),
        ("mixtral", 2, 6),
        ("qwen2_moe", 2, 8),
        ("qwen3_next", 2, 7),
        ("rwkv6", 2, 6),
        ("granitemoehybrid", 2, 8),
        ("nemotron_h", 2, 5),
        ("lfm3", 2, 8),
    ],
)
def test_families(family_folder, name, size, exchanges):
    model = open_model(str(family_folder(name)))
    logits, count = sharded_logits(model.plan, model.weights, size)
    assert relative_error(logits, whole_logits(model.plan, model.weights)) < 2e-3
    assert count == exchanges


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("is_ordered", [False, True])
def test_every_format_is_cut_without_loss(format, is_ordered):
    random, model = np.random.default_rng(0), ArrayModel(Tracer())
    order = random.permutation(768).astype(np.int32) if is_ordered else None
    x = model.tracer.norm(model.input(random.normal(size=(30, 256))), 256, 1e-5)
    up = model.tracer.linear(x, model.weight(random_matrix(random, format, 768, 256)))
    # With a superscale, 256 inputs are rounded together, and the cut parts them. Signs stay exact.
    hidden = model.tracer.activate(up, "tanh", 1e9 if FORMATS[format].superscale else 1e-3)
    down = model.in_parts((random_matrix(random, format, 40, 768), order))
    result = model.tracer.linear(hidden, down, model.weight(random.normal(size=40)))
    program = model.tracer.program(model.tracer.output_rows(result))
    plan = ModelPlan({"main": program}, model.tracer.weights, (), 64, 40)
    logits, count = sharded_logits(plan, model, 2)
    assert count == 1
    assert relative_error(logits, whole_logits(plan, model)) < 1e-5


def test_each_rank_keeps_only_its_own_heads_of_recurrent_state(family_folder):
    model = open_model(str(family_folder("qwen3_next")))
    plans = [model.plan, shard_of(model.plan, model.weights, 1, 2).plan]
    shapes = [[layer.shape for layer in plan.state[0].layers] for plan in plans]
    assert shapes == [[(3, 128), (4, 12, 20)], [(3, 64), (2, 12, 20)]]


def test_experts_with_their_own_column_orders_are_split():
    random, model = np.random.default_rng(0), ArrayModel(Tracer())
    orders = [random.permutation(64).astype(np.int32) for _ in range(3)]
    down = [model.in_parts((random_matrix(random, "f32", 24, 64), order)) for order in orders]
    x, logits = model.input(random.normal(size=(30, 43))).split(40, 3)
    router = model.tracer.record(Router(logits, 2))
    plan = model.plan(mixture(model, x, router, experts(model, random, 3, (128, 40)), down))
    logits, count = sharded_logits(plan, model, 2)
    assert count == 1
    assert relative_error(logits, whole_logits(plan, model)) < 1e-5


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("in_keys", [False, True])
def test_the_ranks_terms_of_a_wider_attention_add_up(ranks, in_keys):
    """On the reference, which alone runs these options. Its all-reduce is done by hand."""
    random, model = np.random.default_rng(0), ArrayModel(Tracer())
    widths = (80, 40) if in_keys else (80, 40, 24)
    x, weight = model.input(random.normal(size=(30, 8))), random.normal(size=(sum(widths), 8))
    parts = [*model.tracer.linear(x, model.weight(weight)).split(*widths), None][:3]
    sinks = model.weight(random.normal(size=4))
    mixed = attention(model, parts, 20, value_size=12, values_in_keys=in_keys, sink_logits=sinks)
    out = model.tracer.linear(mixed, model.weight(random.normal(size=(9, 48))))
    plan, terms = model.plan(out), []
    for shard in (shard_of(plan, model, rank, ranks) for rank in range(ranks)):
        *ops, all_reduce, _ = shard.plan.programs["main"].ops
        own = replace(shard.plan, programs={"main": Program(tuple(ops), {"result": all_reduce.x})})
        terms.append(whole_logits(own, shard.weights, ReferenceBackend()))
    assert relative_error(sum(terms), whole_logits(plan, model, ReferenceBackend())) < 2e-3


def test_adapters_are_split_with_their_products(family_folder):
    model, random = open_model(str(family_folder("llama"))), np.random.default_rng(0)
    ops, size = model.plan.programs["main"].ops, model.plan.vocabulary_size
    ranks = {Target(op.weight): 4 for op in ops if isinstance(op, Linear)}
    adapted = with_adapters(model.plan, [AdapterShape(ranks, size)], size)
    plan = adapted.plan
    matrices = {
        name: 0.1 * random.normal(size=(spec.rows, spec.columns)).astype(np.float32)
        for name, spec in plan.weights.items()
        if spec.role == "adapter"
    }
    readers = {name: lambda start, stop, own=own: own[start:stop] for name, own in matrices.items()}
    weights = AdaptedWeights(model.weights, adapted, readers, ())
    logits, count = sharded_logits(plan, weights, 2)
    assert count == 6
    assert relative_error(logits, whole_logits(plan, weights)) < 2e-3
    assert relative_error(logits, whole_logits(model.plan, model.weights)) > 0.1


@pytest.mark.parametrize("quantization", [None, "q4"])
def test_each_of_two_ranks_holds_about_half_of_a_real_model(smol_folder, quantization):
    model = open_model(str(smol_folder), quantization)

    def size(plan, weights):
        return CpuBackend(1).footprint(plan, weights, roomy(plan)).weights

    shards = [shard_of(model.plan, model.weights, rank, 2) for rank in range(2)]
    shares = [size(one.plan, one.weights) / size(model.plan, model.weights) for one in shards]
    assert [one.plan.state[0].layers[0].heads for one in shards] == [2, 1]
    assert max(shares) <= 0.56


def test_ranks_take_the_memory_nodes_in_turn(tmp_path):
    for cpu in range(4):
        (tmp_path / f"sys/devices/system/cpu/cpu{cpu}/node{cpu // 2}").mkdir(parents=True)
    assert [host.cpus_of_rank(n, tmp_path, range(4)) for n in range(3)] == [{0, 1}, {2, 3}, {0, 1}]
    assert host.cpus_of_rank(1, tmp_path, range(2)) is None
