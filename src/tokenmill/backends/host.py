"""How many cores and how much memory this process can really use."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import psutil

from tokenmill.backends import cgroups

_ROOT = Path("/")


@dataclass(frozen=True)
class ThreadBudget:
    count: int
    reason: str


def available_memory(root: Path = _ROOT) -> int:
    return int(min(psutil.virtual_memory().available, cgroups.memory_headroom(root)))


def thread_budget(root: Path = _ROOT, allowed: Collection[int] | None = None) -> ThreadBudget:
    """One thread for each physical core, within the affinity mask and the container's quota."""
    if allowed is None and hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
    if allowed is None:
        budget = ThreadBudget(psutil.cpu_count(logical=False) or 1, "physical cores")
    else:
        cores = len({_siblings(root, cpu) for cpu in allowed})
        masked = len(allowed) < len(list(root.glob("sys/devices/system/cpu/cpu[0-9]*")))
        budget = ThreadBudget(cores, "cores in the affinity mask" if masked else "physical cores")
    quota = cgroups.cpu_quota(root)
    if quota < budget.count:
        return ThreadBudget(max(1, int(quota)), f"container quota of {quota:g} cores")
    return budget


def _siblings(root: Path, cpu: int) -> str:
    """Names a physical core. Its hardware threads share one set of vector units."""
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)
