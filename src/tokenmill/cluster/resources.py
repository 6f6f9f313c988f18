"""Whether a cluster can hold its models."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy

import ray
from ray._private.state import state

from tokenmill.catalog.schema import ModelEntry
from tokenmill.contracts.errors import ClusterError
from tokenmill.contracts.progress import readable_size


def refuse_what_cannot_fit(new: Sequence[ModelEntry], staying: Iterable[ModelEntry]) -> None:
    """Serve would wait for ever. A cluster that can grow is judged at its largest."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    limits = _limits_of_growth()
    totals = ray.cluster_resources() | limits
    needed: Counter[str] = Counter()
    for entry in staying:
        needed.update(_needs(entry, entry.replica_range[0]))
    for entry in new:
        own = _needs(entry, max(1, entry.first_replicas))
        for name, amount in own.items():
            total, others = totals.get(name, 0), needed[name]
            if amount + others > total + 1e-6:
                taken = f", of which other models hold {_counted(others, name)}" if others else ""
                raise ClusterError(
                    f"{entry.name} needs {_counted(amount, name)}, and the cluster has "
                    f"{'at most ' if limits else ''}{_counted(total, name)}{taken}."
                )
        needed.update(_needs(entry, entry.replica_range[0]))
        if not limits:
            _require_node(entry, nodes)


def total_cpus() -> int:
    return int(ray.cluster_resources().get("CPU", 0))


class Room:
    """What is free now, node by node."""

    def __init__(self) -> None:
        self.can_grow = bool(_limits_of_growth())
        self._nodes = list(state.available_resources_per_node().values())

    def take(self, entry: ModelEntry) -> bool:
        """Whether one more replica fits, which then counts as placed."""
        nodes, needs = deepcopy(self._nodes), entry.worker_resources.items()
        for _ in range(entry.workers):
            fitting = (n for n in nodes if all(n.get(name, 0) >= amount for name, amount in needs))
            if (node := next(fitting, None)) is None:
                return False
            for name, amount in needs:
                node[name] -= amount
        self._nodes = nodes
        return True


def _require_node(entry: ModelEntry, nodes: Sequence[Mapping[str, float]]) -> None:
    for name, amount in entry.worker_resources.items():
        largest = max(node.get(name, 0) for node in nodes)
        if amount > largest:
            raise ClusterError(
                f"A worker of {entry.name} needs {_counted(amount, name)} on one node, and the "
                f"largest has {_counted(largest, name)}."
            )


def _needs(entry: ModelEntry, replicas: int) -> dict[str, float]:
    workers = replicas * entry.workers
    return {name: amount * workers for name, amount in entry.worker_resources.items()}


def _limits_of_growth() -> dict[str, float]:
    """Empty without an autoscaler that can add nodes."""
    limits: dict[str, float] = state.get_max_resources_from_cluster_config() or {}
    present = ray.cluster_resources()
    can_grow = any(amount > present.get(name, 0) for name, amount in limits.items())
    return limits if can_grow else {}


def _counted(amount: float, name: str) -> str:
    if name == "memory":
        return f"{readable_size(int(amount))} of memory"
    return f"{amount:g} {name}{'s' * (amount != 1 and name in ('CPU', 'GPU'))}"
