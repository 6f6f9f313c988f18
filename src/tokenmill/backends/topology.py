"""The cores that a process may use, as Linux describes them."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tokenmill.backends.system_files import read_value

# A core with less than this share of the best one's capacity is slow.
_SLOW_SHARE = 0.5
# Every barrier waits for the slowest thread's last task, so slow cores must add this much together.
_WORTHWHILE_GAIN = 0.5


@dataclass(frozen=True)
class Core:
    threads: str
    """Its hardware threads, which share one set of vector units."""
    capacity: int
    has_shared_cache: bool
    node: int | None


def read_cores(root: Path, allowed: Collection[int]) -> set[Core]:
    cores = set()
    for cpu in allowed:
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        capacity = read_value(folder / "cpu_capacity")
        cores.add(
            Core(
                threads=read_value(folder / "topology/thread_siblings_list") or str(cpu),
                capacity=int(capacity) if capacity.isdecimal() else 1,
                has_shared_cache=(folder / "cache/index3").exists(),
                node=next((int(node.name[4:]) for node in folder.glob("node[0-9]*")), None),
            )
        )
    return cores


def worth_using(cores: Collection[Core]) -> list[Core]:
    """May leave out Arm's little cores, and Intel's low-power ones outside the L3 cache."""
    near = [core for core in cores if core.has_shared_cache] or list(cores)
    slow_below = _SLOW_SHARE * max(core.capacity for core in near)
    fast = [core for core in near if core.capacity >= slow_below]
    gain = sum(min(core.capacity, slow_below) for core in cores if core not in fast)
    return list(cores) if gain > _WORTHWHILE_GAIN * sum(core.capacity for core in fast) else fast
