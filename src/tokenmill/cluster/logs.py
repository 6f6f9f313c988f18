"""The logs that Ray Serve keeps on each node."""

from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_SECONDS_TO_ANSWER = 30
_MOST_FILES = 20
_MOST_BYTES = 1 << 20


def read_logs(app: str, lines: int) -> str:
    """The last lines of each of the latest replicas, also of those that have ended."""
    reading = {}
    for node in filter(lambda node: node["Alive"], ray.nodes()):
        folder = Path(node["RayletSocketName"]).parents[1] / "logs" / "serve"
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        task = ray.remote(_tails).options(num_cpus=0, scheduling_strategy=there)
        reading[task.remote(folder, app, lines)] = node["NodeManagerAddress"]
    ray.wait(list(reading), num_returns=len(reading), timeout=_SECONDS_TO_ANSWER)
    sections = []
    for result, address in reading.items():
        try:
            tails = ray.get(result, timeout=0.1)
        except ray.exceptions.RayError:
            sections.append(f"== The node {address} did not answer ==\n")
            continue
        sections += [f"== Replica {replica} on {address} ==\n{text}" for replica, text in tails]
    return "\n".join(sections)


def _tails(folder: Path, app: str, lines: int) -> list[tuple[str, str]]:
    files = sorted(folder.glob(f"replica_{app}_*.log"), key=lambda path: path.stat().st_mtime)
    tails = []
    for path in files[-_MOST_FILES:]:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _MOST_BYTES))
            text = b"".join(file.readlines()[-lines:]).decode(errors="replace")
        tails.append((path.stem.rpartition("_")[2], text))
    return tails
