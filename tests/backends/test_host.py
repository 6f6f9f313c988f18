"""Limits are read from made-up /proc and /sys trees."""

import ctypes
import os
import platform
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.executors import load_executor
from tokenmill import ConfigError
from tokenmill.backends.cpu import memory, packed_cache
from tokenmill.backends.select import open_backend
from tokenmill.native import _native
from tokenmill.system import host

# Four cores with two threads each, then four with one.
TOPOLOGY = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": (
        f"{cpu % 4},{cpu % 4 + 4}" if cpu < 8 else str(cpu)
    )
    for cpu in range(12)
}
V2 = {"proc/self/cgroup": "0::/pod/app\n"}
V1 = {"proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n"}


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


@pytest.mark.parametrize(
    ("files", "allowed", "count", "reason"),
    [
        ({}, range(12), 8, "physical"),
        ({}, [0, 4, 9], 2, "affinity"),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000"}, range(12), 8, "physical"),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "290000 100000"}, range(12), 2, "quota of 2.9"),
        (V2 | {"sys/fs/cgroup/cpu.max": "20000 100000"}, range(12), 1, "quota"),
        (V2 | {"sys/fs/cgroup/cpu.max": "600000 100000"}, [0, 1], 2, "affinity"),
        (
            V1
            | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000"}
            | {"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"},
            range(12),
            3,
            "quota",
        ),
    ],
)
def test_threads_follow_the_tightest_limit(tmp_path, files, allowed, count, reason):
    budget = host.thread_budget(tree(tmp_path, TOPOLOGY | files), allowed)
    assert budget.count == count
    assert reason in budget.reason


@pytest.mark.parametrize(
    "files",
    [
        V2
        | {
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/memory.current": "900",
            "sys/fs/cgroup/pod/memory.stat": "anon 400\nactive_file 200\ninactive_file 300",
        },
        V1
        | {
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500",
        },
    ],
)
def test_memory_follows_the_container_and_counts_file_cache_as_free(tmp_path, files):
    assert host.available_memory(tree(tmp_path, files)) == 600


@pytest.mark.parametrize("counter", ["file_mapped", "total_mapped_file"])
def test_mapped_files_are_not_free_in_a_container(tmp_path, counter):
    files = V2 | {
        "sys/fs/cgroup/pod/memory.max": "1000",
        "sys/fs/cgroup/pod/memory.current": "900",
        "sys/fs/cgroup/pod/memory.stat": f"active_file 500\n{counter} 350\nshmem 50",
    }
    assert host.available_memory(tree(tmp_path, files)) == 300


@pytest.fixture
def free_kilobytes(tmp_path, monkeypatch):
    """On a host where 1,000 kB are free or file cache."""
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path / "home"))
    memory = SimpleNamespace(available=1000 * 1024)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: memory)

    def read(own=0, **sizes):
        lines = [f"{name}:  {size} kB" for name, size in sizes.items()]
        files = {
            "proc/meminfo": "\n".join([*lines, "HugePages_Total:  0"]),
            "proc/self/status": f"Name:\tpython\nRssFile:\t  {own} kB",
        }
        return host.available_memory(tree(tmp_path, files)) // 1024

    return read


def test_mapped_files_are_not_free_on_the_host(free_kilobytes):
    assert free_kilobytes(Mapped=500, Shmem=100) == 600


def test_a_file_that_is_locked_in_memory_counts_once(free_kilobytes):
    assert free_kilobytes(Mapped=5000, MemFree=900) == 900


def test_only_weights_may_keep_more_than_half_of_the_memory(free_kilobytes):
    assert free_kilobytes(Mapped=1000) == 500
    assert free_kilobytes(Mapped=1000, own=700) == 300
    entry, ends = packed_cache.entry_path("weights"), [800 * 1024]
    packed_cache.write(entry, [np.zeros(ends[0], np.uint8)], ends)
    assert free_kilobytes(Mapped=1000) == 500
    mapped = packed_cache.open_mapped(entry, ends, is_paged=False)
    assert free_kilobytes(Mapped=1000) == 199
    del mapped
    assert free_kilobytes(Mapped=1000) == 500


def cpu_files(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": str(value) for cpu, value in values.items()}


BIG_LITTLE = cpu_files(
    "cpu_capacity",
    {cpu: 1024 if cpu % 4 == 0 and cpu < 8 else 850 if cpu < 8 else 400 for cpu in range(12)},
)
LOW_POWER = cpu_files("cache/index3/shared_cpu_list", dict.fromkeys(range(10), "0-9"))


@pytest.mark.parametrize(
    ("files", "allowed", "count"),
    [
        (BIG_LITTLE, range(12), 4),
        (BIG_LITTLE, [8, 9], 2),
        (LOW_POWER, range(12), 6),
        (LOW_POWER, [10, 11], 2),
        (BIG_LITTLE, [0, 8, 9, 10], 4),
        (LOW_POWER, [0, 10, 11], 3),
    ],
)
def test_much_slower_cores_are_used_only_where_they_add_much(tmp_path, files, allowed, count):
    assert host.thread_budget(tree(tmp_path, TOPOLOGY | files), allowed).count == count


def test_numa_nodes_are_those_of_the_allowed_cores(tmp_path):
    root = tree(
        tmp_path, cpu_files("node0/cpulist", {0: "", 1: ""}) | cpu_files("node12/cpulist", {2: ""})
    )
    found = [host.memory_nodes(2, root, allowed) for allowed in ([0, 1], [1, 2], [0, 1, 2], [5])]
    assert found == [[], [0, 12], [], []]
    assert host.memory_nodes(2, tree(root, {"proc/self/numa_maps": "7f00 default"}), [1, 2])
    assert not host.memory_nodes(2, tree(root, {"proc/self/numa_maps": "7f00 bind:0"}), [1, 2])


def memory_policy(array):
    """As the kernel reports it for the array's last byte."""
    address = array.ctypes.data + array.nbytes - 1
    mappings = [line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines()]
    return [policy for start, policy, *_ in mappings if int(start, 16) <= address][-1]


def may_set_memory_policies():
    """A container may forbid it. An empty range changes nothing."""
    mbind = {"x86_64": 237, "aarch64": 235}[platform.machine()]
    return ctypes.CDLL(None).syscall(*map(ctypes.c_ulong, (mbind, 0, 0, 0, 0, 0, 0))) == 0


@pytest.mark.parametrize("nodes", [[], [0, 1]])
def test_weights_and_the_kv_cache_are_spread_over_the_nodes(tiny, monkeypatch, nodes):
    """The system passes over a node that it lacks."""
    monkeypatch.setattr(host, "memory_nodes", lambda threads: nodes)
    executor = load_executor(tiny)
    expected = "interleave" if nodes and may_set_memory_policies() else "default"
    for array in (executor._weights.blocks[0], executor._executable.state_memory(0)):
        assert memory_policy(array).partition(":")[0] == expected


def test_a_refusal_to_spread_memory_is_reported_once(caplog):
    memory._warn_of_refusal.cache_clear()
    for _ in range(2):
        assert memory_policy(memory.allocate(1 << 20, [1000])) == "default"
    assert caplog.text.count("NUMA") == 1


def server(nodes, cores_of_cache):
    """16 cores, of which core i has the CPUs i and i + 16."""
    files = {}
    for cpu in range(32):
        core = cpu % 16
        files |= cpu_files("topology/thread_siblings_list", {cpu: f"{core},{core + 16}"})
        files |= cpu_files("cache/index3/shared_cpu_list", {cpu: core // cores_of_cache})
        files |= cpu_files(f"node{core * nodes // 16}/cpulist", {cpu: ""})
    return files


@pytest.mark.parametrize(
    ("nodes", "cores_of_cache", "cores_of_domain"), [(2, 4, 4), (1, 8, 8), (2, 16, 8), (2, 1, 8)]
)
def test_threads_are_pinned_to_caches_or_nodes(tmp_path, nodes, cores_of_cache, cores_of_domain):
    pins = host.cpus_of_threads(16, tree(tmp_path, server(nodes, cores_of_cache)), range(32))
    domains = [
        {cpu for cpu in range(32) if cpu % 16 // cores_of_domain == domain}
        for domain in range(16 // cores_of_domain)
    ]
    assert pins == domains * cores_of_domain


def test_each_domain_gets_as_many_threads_as_it_has_allowed_cores(tmp_path):
    pins = host.cpus_of_threads(13, tree(tmp_path, server(2, 8)), range(3, 16))
    assert Counter(map(frozenset, pins)) == {frozenset(range(3, 8)): 5, frozenset(range(8, 16)): 8}


@pytest.mark.parametrize(
    ("threads", "files", "allowed"),
    [
        (8, server(2, 4), range(32)),
        (32, server(2, 4), range(32)),
        (16, server(2, 4) | V2 | {"sys/fs/cgroup/cpu.max": "800000 100000"}, range(32)),
        (16, server(1, 16), range(32)),
        (16, server(1, 2), range(32)),
        (9, server(2, 4), range(9)),
    ],
    ids=["half the cores", "more than the cores", "quota", "one cache", "tiny caches", "lone core"],
)
def test_threads_are_not_pinned_where_it_could_harm(tmp_path, threads, files, allowed):
    assert host.cpus_of_threads(threads, tree(tmp_path, files), allowed) == []


def test_the_helpers_are_pinned_and_the_caller_is_not(monkeypatch):
    allowed, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
    pins = [{min(allowed)}, {max(allowed)}] * 5 + [{min(allowed)}]
    monkeypatch.setattr(host, "cpus_of_threads", lambda threads: pins)
    device = open_backend("cpu", len(pins))._device()
    helpers = set(os.listdir("/proc/self/task")) - before
    found = [os.sched_getaffinity(int(helper)) for helper in helpers]
    assert sorted(found, key=min) == sorted(pins[1:], key=min)
    assert os.sched_getaffinity(0) == allowed
    assert not device.pin(1, [8191])


def test_the_best_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv("TOKENMILL_ISA", raising=False)
    assert f"({_native.supported_instruction_sets()[-1]})" in open_backend("auto", None).description


def test_an_instruction_set_can_be_forced(isa):
    assert f"({isa})" in open_backend("auto", None).description


def test_an_absent_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("TOKENMILL_ISA", "avx1024")
    with pytest.raises(ConfigError, match=r"avx1024.*portable"):
        open_backend("auto", None)
