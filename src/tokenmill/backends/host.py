"""How many cores and how much memory this process can really use."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from tokenmill.backends import cgroups, topology

_ROOT = Path("/")


@dataclass(frozen=True)
class ThreadBudget:
    count: int
    reason: str


def available_memory(root: Path = _ROOT) -> int:
    return int(min(psutil.virtual_memory().available, cgroups.memory_headroom(root)))


def thread_budget(root: Path = _ROOT, allowed: Collection[int] | None = None) -> ThreadBudget:
    """One thread for each physical core, within the affinity mask and the container's quota."""
    if (allowed := allowed or _allowed_cpus()) is None:
        budget = ThreadBudget(psutil.cpu_count(logical=False) or 1, "physical cores")
    else:
        cores = topology.read_cores(root, allowed)
        count = len(topology.worth_using(cores))
        masked = len(allowed) < len(list(root.glob("sys/devices/system/cpu/cpu[0-9]*")))
        reason = "cores in the affinity mask" if masked else "physical cores"
        budget = ThreadBudget(
            count, reason if count == len(cores) else f"{reason}, less the slow ones"
        )
    quota = cgroups.cpu_quota(root)
    if quota < budget.count:
        return ThreadBudget(max(1, int(quota)), f"container quota of {quota:g} cores")
    return budget


def memory_nodes(
    threads: int, root: Path = _ROOT, allowed: Collection[int] | None = None
) -> list[int]:
    """The NUMA nodes to spread weights over: none if one node has the cores, or numactl decides."""
    cores = topology.read_cores(root, allowed or _allowed_cpus() or ())
    sizes = Counter(core.node for core in cores if core.node is not None)
    if len(sizes) < 2 or threads <= max(sizes.values()) or _has_memory_policy(root):
        return []
    return sorted(sizes)


def cpus_of_rank(
    rank: int, root: Path = _ROOT, allowed: Collection[int] | None = None
) -> set[int] | None:
    """The ranks of one host take its NUMA nodes in turn. None where it has only one."""
    nodes: defaultdict[int | None, set[int]] = defaultdict(set)
    for cpu in sorted(allowed or _allowed_cpus() or ()):
        (core,) = topology.read_cores(root, [cpu])
        nodes[core.node].add(cpu)
    return list(nodes.values())[rank % len(nodes)] if len(nodes) > 1 else None


@contextlib.contextmanager
def pinned(cpus: Collection[int] | None) -> Iterator[None]:
    """Of this thread, and of the threads that it starts meanwhile."""
    if cpus is None:
        yield
        return
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, usual)


def _has_memory_policy(root: Path) -> bool:
    with contextlib.suppress(OSError), (root / "proc/self/numa_maps").open() as mappings:
        return mappings.readline().split()[1:2] != ["default"]
    return False


def _allowed_cpus() -> Collection[int] | None:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
