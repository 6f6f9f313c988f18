"""The native all-reduce and all-gather, over both transports, against NumPy."""

from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np
import pytest

from tests.parallel.test_sharding import groups_of
from tokenmill.backends.cpu.running import run
from tokenmill.contracts.batch import indices, loose_rows
from tokenmill.native import _native

TRANSPORTS = pytest.mark.parametrize("share_host", [True, False], ids=["memory", "sockets"])


def exchange(group, x, width, edges=None, only_to_first=False, repeats=1):
    out = np.zeros((len(x), width), np.float32)
    program = _native.Program(_native.Device("portable", 2))
    program.exchange(_native.RowSet.tokens, group.communicator(), x, edges, only_to_first, out)
    for _ in range(repeats):
        run(program, loose_rows(np.zeros(len(x), np.int32)))
    return out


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
    sums = on_every_rank(groups, lambda g, x: exchange(g, x, shape[1], repeats=3), parts)
    kind = _native.SharedMemoryCommunicator if share_host else _native.SocketCommunicator
    assert all(isinstance(group.communicator(), kind) for group in groups)
    for own in sums:
        np.testing.assert_array_equal(own, reduce(np.add, parts))


@TRANSPORTS
@pytest.mark.parametrize("only_to_first", [False, True])
def test_uneven_parts_are_gathered(share_host, only_to_first):
    whole = np.random.default_rng(0).normal(size=(3, 400_000)).astype(np.float32)
    edges = indices([0, 300_000, 300_005, 400_000])
    results = on_every_rank(
        groups_of(3, share_host),
        lambda group, x: exchange(group, x, 400_000, edges, only_to_first, repeats=2),
        np.hsplit(whole, edges[1:-1]),
    )
    for own in results[:1] if only_to_first else results:
        np.testing.assert_array_equal(own, whole)


@TRANSPORTS
@pytest.mark.parametrize("fate", ["silent", "parted"])
def test_a_wait_for_a_lost_rank_ends(share_host, fate, monkeypatch):
    monkeypatch.setenv("TOKENMILL_STALL_SECONDS", "0.3" if fate == "silent" else "100")
    leader, other = groups = groups_of(2, share_host)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda group: group.communicator(), groups))
        waiting = pool.submit(exchange, leader, np.ones((1, 4), np.float32), 4)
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
        exchange(leader, np.ones((1, 4), np.float32), 4)
    assert "no memory left" in leader.links[0].last_words()
    leader.close()
    other.close()
