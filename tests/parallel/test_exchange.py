"""The native all-reduce and all-gather, over both transports, against NumPy."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest

from tests.support.random_weights import RandomWeights, plan_of
from tests.support.ranks import groups_of
from tokenmill.backends.cpu.executor import CpuExecutor
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.contracts.backend import Capacity
from tokenmill.contracts.batch import Batch
from tokenmill.ir.ops.all_gather import AllGather
from tokenmill.ir.ops.all_reduce import AllReduce
from tokenmill.ir.ops.input import Input
from tokenmill.ir.tracer import Tracer
from tokenmill.native import _native

TRANSPORTS = pytest.mark.parametrize("share_host", [True, False], ids=["memory", "sockets"])


def exchange(group, x, edges=None, root_only=False, repeats=1):
    trace = Tracer()
    own = trace.emit(Input("x", x.shape[1]))
    op = AllReduce(own, root_only) if edges is None else AllGather(own, tuple(edges), root_only)
    plan = plan_of(trace, trace.emit(op))
    weights, capacity = PackedWeights(plan, RandomWeights(plan)), Capacity(len(x), len(x), ())
    executor = CpuExecutor(_native.Device("portable", 2), plan, weights, capacity, group)
    batch = replace(Batch.of_rows(np.zeros(len(x), np.int32)), inputs={"x": x})
    return [executor.forward(batch) for _ in range(repeats)][-1]


def on_every_rank(groups, action, *arguments):
    with ThreadPoolExecutor(len(groups)) as pool:
        results = list(pool.map(action, groups, *arguments))
    for group in groups:
        group.close()
    return results


@TRANSPORTS
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("shape", [(1, 7), (300, 2000), (2, 300_000)], ids=str)
def test_every_rank_gets_the_sum_in_the_order_of_the_ranks(share_host, size, shape):
    parts = np.random.default_rng(0).normal(size=(size, *shape)).astype(np.float32)
    groups = groups_of(size, share_host)
    sums = on_every_rank(groups, lambda g, x: exchange(g, x, repeats=3), parts)
    kind = _native.SharedMemoryCommunicator if share_host else _native.SocketCommunicator
    assert all(isinstance(group.communicator(), kind) for group in groups)
    for own in sums:
        np.testing.assert_array_equal(own, reduce(np.add, parts))


@TRANSPORTS
@pytest.mark.parametrize("root_only", [False, True])
def test_uneven_parts_are_gathered(share_host, root_only):
    whole = np.random.default_rng(0).normal(size=(3, 400_000)).astype(np.float32)
    edges = [0, 300_000, 300_005, 400_000]
    results = on_every_rank(
        groups_of(3, share_host),
        lambda group, x: exchange(group, x, edges, root_only, repeats=2),
        np.hsplit(whole, edges[1:-1]),
    )
    for own in results[:1] if root_only else results:
        np.testing.assert_array_equal(own, whole)


@TRANSPORTS
@pytest.mark.parametrize("fate", ["silent", "parted"])
def test_a_wait_for_a_lost_rank_ends(share_host, fate, monkeypatch):
    monkeypatch.setenv("TOKENMILL_STALL_SECONDS", "0.3" if fate == "silent" else "100")
    leader, other = groups = groups_of(2, share_host)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda group: group.communicator(), groups))
        waiting = pool.submit(exchange, leader, np.ones((1, 4), np.float32))
        if fate == "parted":
            leader.close()
        with pytest.raises(_native.PeerLost, match="Rank 1 is lost"):
            waiting.result(20)
    leader.close()
    other.close()


def test_a_report_of_failure_is_not_taken_for_numbers():
    leader, other = groups = groups_of(2, share_host=False)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda group: group.communicator(), groups))
    other.links[0].send_failure("It has no memory left for this step.")
    with pytest.raises(_native.PeerLost, match="left the step"):
        exchange(leader, np.ones((1, 4), np.float32))
    assert "no memory left" in leader.links[0].close_reason()
    leader.close()
    other.close()
