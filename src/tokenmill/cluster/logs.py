"""The logs that Ray Serve keeps on each node."""

from collections.abc import Mapping
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tokenmill.cluster.naming import app_of
from tokenmill.cluster.ray_internals import nodes, replica_log_files

_SECONDS_TO_ANSWER = 30
_MOST_FILES = 20
_MOST_BYTES = 1 << 20


def read_model_logs(model: str, lines: int) -> str:
    titles = {app_of(model): "Replica", app_of(model, "prefill"): "Prefill replica"}
    return read_logs(titles, lines)


def read_logs(titles: Mapping[str, str], lines: int) -> str:
    """The last lines of the latest replicas, also of those that have ended.

    `titles` says what to call the replicas of each application.
    """
    reading = {}
    for node in filter(lambda node: node.is_alive, nodes()):
        there = NodeAffinitySchedulingStrategy(node.id, soft=False)
        task = ray.remote(_tails).options(num_cpus=0, scheduling_strategy=there)
        reading[task.remote(node.serve_logs, titles, lines)] = node.address
    ray.wait(list(reading), num_returns=len(reading), timeout=_SECONDS_TO_ANSWER)
    sections = []
    for result, address in reading.items():
        try:
            tails = ray.get(result, timeout=0.1)
        except ray.exceptions.RayError:
            sections.append(f"== The node {address} did not answer ==\n")
            continue
        sections += [f"== {replica} on {address} ==\n{text}" for replica, text in tails]
    return "\n".join(sections)


def _tails(folder: Path, titles: Mapping[str, str], lines: int) -> list[tuple[str, str]]:
    tails = []
    for app, title in titles.items():
        files = replica_log_files(folder, app).items()
        for replica, path in sorted(files, key=lambda pair: pair[1].stat().st_mtime)[-_MOST_FILES:]:
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _MOST_BYTES))
                text = b"".join(file.readlines()[-lines:]).decode(errors="replace")
            tails.append((f"{title} {replica}", text))
    return tails
