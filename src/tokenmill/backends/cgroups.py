"""The CPU and memory limits of the container that this process runs in."""

import math
from collections.abc import Iterator
from pathlib import Path

from tokenmill.backends.system_files import read_value


def cpu_quota(root: Path) -> float:
    """The tightest quota in cores, or infinity."""
    quota = math.inf
    for folder in _folders(root, "cpu"):
        fields = read_value(folder / "cpu.max").split()
        if not fields:  # Version 1 has a file for each.
            fields = [read_value(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        if len(fields) == 2 and all(field.isdigit() for field in fields):
            quota = min(quota, int(fields[0]) / int(fields[1]))
    return quota


def memory_headroom(root: Path) -> float:
    """The bytes left under the tightest limit, or infinity. File cache counts as free."""
    headroom = math.inf
    for folder in _folders(root, "memory"):
        limit = _read_either(folder, "memory.max", "memory.limit_in_bytes")
        usage = _read_either(folder, "memory.current", "memory.usage_in_bytes")
        if limit.isdigit():
            headroom = min(headroom, int(limit) - int(usage or 0) + _file_cache(folder))
    return max(headroom, 0)


def _read_either(folder: Path, version_2: str, version_1: str) -> str:
    return read_value(folder / version_2) or read_value(folder / version_1)


def _file_cache(folder: Path) -> int:
    counters = dict(line.split() for line in read_value(folder / "memory.stat").splitlines())
    # Version 1 counts a group's descendants only in its totals.
    return sum(
        int(counters.get(f"total_{name}", counters.get(name, 0)))
        for name in ("active_file", "inactive_file")
    )


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, in cgroups of version 1 and 2."""
    for line in read_value(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        path = Path(group.lstrip("/"))
        for ancestor in (path, *path.parents):
            yield mount / ancestor
