"""Shards of plans, run as threads that meet over real sockets."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.executors import ArrayModel, logits_in_chunks, relative_error, roomy
from tests.support.formats import FORMATS, random_matrix
from tokenmill.api.opening import open_model
from tokenmill.backends import host
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.cpu.executor import CpuExecutor
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.ir import ops
from tokenmill.ir.plan import ModelPlan
from tokenmill.ir.tracer import Tracer
from tokenmill.native import _native
from tokenmill.parallel.group import RankGroup
from tokenmill.parallel.link import Link
from tokenmill.parallel.sharding import shard_of

TOKENS = list(range(5, 30))


def groups_of(size, share_host):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = [
            (socket.create_connection(listener.getsockname()), listener.accept()[0])
            for _ in range(size - 1)
        ]
    links = [[Link(near, "other") for _, near in ends], *([Link(far, "leader")] for far, _ in ends)]
    return [RankGroup(own, rank, size, share_host, "secret") for rank, own in enumerate(links)]


def load_rank(plan, weights, group):
    device = _native.Device(_native.supported_instruction_sets()[-1], 1)
    return CpuExecutor(device, plan, PackedWeights(plan, weights), roomy(plan), group)


def sharded_logits(plan, weights, size, share_host=True):
    """Also returns how many exchanges a step has."""
    shards = [shard_of(plan, weights, rank, size) for rank in range(size)]
    groups = groups_of(size, share_host)

    def run(shard, group):
        return logits_in_chunks(load_rank(shard.plan, shard.weights, group), TOKENS, [20, 21])

    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(run, shards, groups))
    for group in groups:
        group.close()
    return results[0], sum(
        isinstance(op, ops.Exchange) for op in shards[0].plan.programs["main"].ops
    )


def whole_logits(plan, weights):
    return logits_in_chunks(CpuBackend(1).load(plan, weights, roomy(plan)), TOKENS)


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
        ("qwen3_next", 2, 6),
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
    hidden = model.tracer.activate(up, "tanh", 1e-3)
    down = model.stacked((random_matrix(random, format, 40, 768), order))
    result = model.tracer.linear(hidden, down, model.weight(random.normal(size=40)))
    program = model.tracer.program(model.tracer.output_rows(result))
    plan = ModelPlan({"main": program}, model.tracer.weights, (), 64, 40)
    logits, count = sharded_logits(plan, model, 2)
    assert count == 1
    assert relative_error(logits, whole_logits(plan, model)) < 1e-5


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
