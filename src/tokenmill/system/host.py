"""How many cores and how much memory this process can really use, by its CPUs and its cgroups."""

import contextlib
import ctypes
import itertools
import math
import os
import platform
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import psutil

from tokenmill.system.storage import locked_bytes, packed_folder

_ROOT = Path("/")
# A core with less than this share of the best one's capacity is slow.
_SLOW_SHARE = 0.5
# Every barrier waits for the slowest thread's last task, so slow cores must add this much together.
_WORTHWHILE_GAIN = 0.5
# A pinned thread keeps the choice of so many cores, so that it can leave one that is busy.
_FEWEST_PINNED_CORES = 4
# The C library has no wrapper for this system call.
_MBIND = {"x86_64": 237, "aarch64": 235}
_INTERLEAVE = 3


@dataclass(frozen=True)
class ThreadBudget:
    count: int
    reason: str


def available_memory(root: Path = _ROOT) -> int:
    """Cached files count as free, unless a process has mapped them, as it does with weights."""
    rooms = [_machine_room(root), *_cgroup_rooms(root)]
    return max(0, min(room - _kept_files(room, mapped, root) for room, mapped in rooms))


def _kept_files(room: int, mapped: int, root: Path) -> int:
    """How many bytes of mapped files must stay in memory.

    A database may map the whole file cache, which the system takes back on demand. So only
    weights count beyond half of the room: those of this process, or of all that share its home.
    """
    if mapped <= room // 2:
        return mapped
    own = _read_sizes(root / "proc/self/status")["RssFile"]
    packed = sum(map(locked_bytes, packed_folder().glob("*.bin")))
    return min(mapped, max(room // 2, own, packed))


def _machine_room(root: Path) -> tuple[int, int]:
    """The bytes that are free or file cache, and how many of them are mapped."""
    room, sizes = int(psutil.virtual_memory().available), _read_sizes(root / "proc/meminfo")
    # Shared memory and locked files are mapped too, but are no part of the room.
    return room, max(0, min(sizes["Mapped"] - sizes["Shmem"], room - sizes["MemFree"]))


def _read_sizes(path: Path) -> Counter[str]:
    sizes = re.findall(r"^(\w+):\s+(\d+) kB", _read_value(path), re.MULTILINE)
    return Counter({name: 1024 * int(kilobytes) for name, kilobytes in sizes})


def thread_budget(root: Path = _ROOT, allowed: Collection[int] | None = None) -> ThreadBudget:
    """One thread for each physical core, within the affinity mask and the container's quota."""
    if (allowed := allowed or _allowed_cpus()) is None:
        budget = _budget_without_topology()
    else:
        cores = read_cores(root, allowed)
        count = len(_worth_using(cores))
        masked = len(allowed) < len(list(root.glob("sys/devices/system/cpu/cpu[0-9]*")))
        reason = "cores in the affinity mask" if masked else "physical cores"
        budget = ThreadBudget(
            count, reason if count == len(cores) else f"{reason}, less the slow ones"
        )
    quota = _cpu_quota(root)
    if quota < budget.count:
        return ThreadBudget(max(1, int(quota)), f"container quota of {quota:g} cores")
    return budget


def _budget_without_topology() -> ThreadBudget:
    """For macOS and Windows, which have no /sys."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "darwin" and 0 < (fast := _fast_apple_cores()) < cores:
        return ThreadBudget(fast, "physical cores, less the slow ones")
    if sys.platform == "win32":
        allowed, cpus = len(psutil.Process().cpu_affinity()), os.cpu_count() or 1
        if allowed < min(cpus, 64):  # A mask covers only one group of 64 CPUs.
            return ThreadBudget(max(1, allowed * cores // cpus), "cores in the affinity mask")
    return ThreadBudget(cores, "physical cores")


def _fast_apple_cores() -> int:
    """Apple's efficiency cores add too little to be worth waiting for."""
    count = 0
    for level in range(int.from_bytes(_sysctl("hw.nperflevels"), "little")):
        if not _sysctl(f"hw.perflevel{level}.name").startswith(b"Efficiency"):
            count += int.from_bytes(_sysctl(f"hw.perflevel{level}.physicalcpu"), "little")
    return count


def _sysctl(name: str) -> bytes:
    """It is empty if macOS has no such value."""
    value = ctypes.create_string_buffer(64)
    size, read = ctypes.c_size_t(len(value)), ctypes.CDLL(None).sysctlbyname
    has_failed = read(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if has_failed else value.raw[: size.value]


def interleave(address: int, size: int, nodes: Sequence[int]) -> bool:
    """Whether the system agrees to spread these untouched pages over the NUMA nodes."""
    if (call := _MBIND.get(platform.machine())) is None or sys.platform != "linux":
        return False
    words = max(nodes) // 64 + 1
    mask = sum(1 << node for node in nodes).to_bytes(8 * words, "little")
    numbers = map(ctypes.c_ulong, (call, address, size, _INTERLEAVE))
    return not ctypes.CDLL(None).syscall(*numbers, mask, ctypes.c_ulong(64 * words + 1), 0)


def memory_nodes(
    threads: int, root: Path = _ROOT, allowed: Collection[int] | None = None
) -> list[int]:
    """The NUMA nodes to spread memory over: none if one node has the cores, or numactl decides."""
    cores = read_cores(root, allowed or _allowed_cpus() or ())
    sizes = Counter(core.node for core in cores if core.node is not None)
    if len(sizes) < 2 or threads <= max(sizes.values()) or _has_memory_policy(root):
        return []
    return sorted(sizes)


def cpus_of_threads(
    threads: int, root: Path = _ROOT, allowed: Collection[int] | None = None
) -> list[set[int]]:
    """The CPUs to pin each thread to: those of one L3 cache, or else of one NUMA node.

    It is empty unless there is a thread for each core, and no quota below that. With fewer, other
    processes may be meant to have the rest, and only the system knows which cores they are on.
    """
    cpus_of_core: defaultdict[Core, set[int]] = defaultdict(set)
    for cpu in sorted(allowed or _allowed_cpus() or ()):
        (core,) = read_cores(root, [cpu])
        cpus_of_core[core].add(cpu)
    if threads != len(cpus_of_core) or _cpu_quota(root) < threads:
        return []
    for domain_of in (attrgetter("node", "shared_cache"), attrgetter("node")):
        domains: defaultdict[object, list[set[int]]] = defaultdict(list)
        for core, cpus in cpus_of_core.items():
            domains[domain_of(core)].append(cpus)
        if len(domains) > 1 and min(map(len, domains.values())) >= _FEWEST_PINNED_CORES:
            # The domains take turns, since some operations run on only the first threads.
            seats = ([set().union(*cores)] * len(cores) for cores in domains.values())
            return [cpus for turn in itertools.zip_longest(*seats) for cpus in turn if cpus]
    return []


def cpus_of_rank(
    rank: int, root: Path = _ROOT, allowed: Collection[int] | None = None
) -> set[int] | None:
    """The ranks of one host take its NUMA nodes in turn. None where it has only one."""
    nodes: defaultdict[int | None, set[int]] = defaultdict(set)
    for cpu in sorted(allowed or _allowed_cpus() or ()):
        (core,) = read_cores(root, [cpu])
        nodes[core.node].add(cpu)
    return list(nodes.values())[rank % len(nodes)] if len(nodes) > 1 else None


@contextlib.contextmanager
def pinned(cpus: Collection[int] | None) -> Iterator[None]:
    """Set the CPU affinity of this thread, and of the threads that it starts meanwhile."""
    if cpus is None or (usual := _allowed_cpus()) is None:
        yield
        return
    pin(cpus)
    try:
        yield
    finally:
        pin(usual)


def pin(cpus: Collection[int]) -> None:
    """Keep this thread, and those that it starts, on these CPUs. Only Linux names any."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, cpus)


def _has_memory_policy(root: Path) -> bool:
    with contextlib.suppress(OSError), (root / "proc/self/numa_maps").open("rb") as mappings:
        return mappings.readline().split()[1:2] != [b"default"]
    return False


def _allowed_cpus() -> Collection[int] | None:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return None


@dataclass(frozen=True)
class Core:
    threads: str
    """Its hardware threads, which share one set of vector units."""
    capacity: int
    shared_cache: str
    """The CPUs that share its L3 cache. It is empty if it has none."""
    node: int | None


def read_cores(root: Path, allowed: Collection[int]) -> set[Core]:
    cores = set()
    for cpu in allowed:
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        capacity = _read_value(folder / "cpu_capacity")
        cores.add(
            Core(
                threads=_read_value(folder / "topology/thread_siblings_list") or str(cpu),
                capacity=int(capacity) if capacity.isdecimal() else 1,
                shared_cache=_read_value(folder / "cache/index3/shared_cpu_list"),
                node=next((int(node.name[4:]) for node in folder.glob("node[0-9]*")), None),
            )
        )
    return cores


def _worth_using(cores: Collection[Core]) -> list[Core]:
    """The cores to run on, perhaps without Arm's little ones or Intel's outside the L3 cache."""
    near = [core for core in cores if core.shared_cache] or list(cores)
    slow_below = _SLOW_SHARE * max(core.capacity for core in near)
    fast = [core for core in near if core.capacity >= slow_below]
    gain = sum(min(core.capacity, slow_below) for core in cores if core not in fast)
    return list(cores) if gain > _WORTHWHILE_GAIN * sum(core.capacity for core in fast) else fast


def _cpu_quota(root: Path) -> float:
    """The tightest cgroup quota in cores, or infinity."""
    quota = math.inf
    for folder in _cgroup_folders(root, "cpu"):
        fields = _read_value(folder / "cpu.max").split()
        if not fields:  # Version 1 has a file for each.
            fields = [_read_value(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        if len(fields) == 2 and all(field.isdigit() for field in fields):
            quota = min(quota, int(fields[0]) / int(fields[1]))
    return quota


def _cgroup_rooms(root: Path) -> Iterator[tuple[int, int]]:
    """Under each cgroup limit, the bytes that are free or file cache, and how many are mapped."""
    for folder in _cgroup_folders(root, "memory"):
        limit = _read_either(folder, "memory.max", "memory.limit_in_bytes")
        usage = _read_either(folder, "memory.current", "memory.usage_in_bytes")
        if limit.isdigit():
            cached, mapped = _file_cache(folder)
            yield int(limit) - int(usage or 0) + cached, mapped


def _read_either(folder: Path, version_2: str, version_1: str) -> str:
    return _read_value(folder / version_2) or _read_value(folder / version_1)


def _file_cache(folder: Path) -> tuple[int, int]:
    """Its bytes, and those that are mapped."""
    counters = dict(line.split() for line in _read_value(folder / "memory.stat").splitlines())

    def total(*names: str) -> int:
        # Version 1 counts a group's descendants only in its totals.
        return sum(int(counters.get(f"total_{name}", counters.get(name, 0))) for name in names)

    cached = total("active_file", "inactive_file")
    return cached, min(cached, max(0, total("file_mapped", "mapped_file") - total("shmem")))


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, in cgroups of version 1 and 2."""
    for line in _read_value(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        path = Path(group.lstrip("/"))
        for ancestor in (path, *path.parents):
            yield mount / ancestor


def _read_value(path: Path) -> str:
    """The text of a small file in /proc or /sys, of which any may be absent."""
    if sys.platform == "win32":  # There they are folders that anyone could make.
        return ""
    try:
        return path.read_text("utf-8", "replace").strip()
    except OSError:
        return ""
