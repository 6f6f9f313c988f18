"""Whether a cluster can hold its models."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy

from tokenmill.catalog.schema import ModelEntry
from tokenmill.cluster import ray_internals
from tokenmill.contracts.errors import ClusterError
from tokenmill.system.progress import readable_size


def refuse_what_cannot_fit(new: Sequence[ModelEntry], staying: Iterable[ModelEntry]) -> None:
    """Raise where Serve would wait for ever. An autoscaling cluster is judged at its largest."""
    limits = _limits_of_growth()
    totals = total_resources() | limits
    needed: Counter[str] = Counter()
    for entry in staying:
        needed.update(_needs(entry, _fewest_replicas))
    for entry in new:
        for name, amount in _needs(entry, _first_replicas).items():
            total, others = totals.get(name, 0), needed[name]
            if amount + others > total + 1e-6:
                pools = " for its two pools" if entry.prefill is not None else ""
                taken = f", of which other models hold {_counted(others, name)}" if others else ""
                raise ClusterError(
                    f"{entry.name} needs {_counted(amount, name)}{pools}, and the cluster has "
                    f"{'at most ' if limits else ''}{_counted(total, name)}{taken}."
                )
        needed.update(_needs(entry, _fewest_replicas))
        if not limits:
            _require_nodes(entry)


def total_resources() -> dict[str, float]:
    return _sum(node.resources for node in ray_internals.nodes() if node.is_alive)


def free_resources() -> dict[str, float]:
    return _sum(ray_internals.free_resources())


def total_cpus() -> int:
    return int(total_resources().get("CPU", 0))


class FreeResources:
    """The resources that are free now, node by node."""

    def __init__(self) -> None:
        self.can_grow = bool(_limits_of_growth())
        self._nodes = ray_internals.free_resources()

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


def _require_nodes(entry: ModelEntry) -> None:
    nodes = [node.resources for node in ray_internals.nodes() if node.is_alive]
    for pool, own in entry.pools.items():
        worker = "prefill worker" if pool == "prefill" else "worker"
        for name, amount in own.worker_resources.items():
            largest = max(node.get(name, 0) for node in nodes)
            if amount > largest:
                raise ClusterError(
                    f"A {worker} of {entry.name} needs {_counted(amount, name)} on one node, and "
                    f"the largest has {_counted(largest, name)}."
                )


def _needs(entry: ModelEntry, replicas_of: Callable[[ModelEntry], int]) -> dict[str, float]:
    """The resources that all of an entry's pools need together."""
    needs: Counter[str] = Counter()
    for own in entry.pools.values():
        workers = replicas_of(own) * own.workers
        needs.update({name: amount * workers for name, amount in own.worker_resources.items()})
    return dict(needs)


def _fewest_replicas(pool: ModelEntry) -> int:
    return pool.replica_range[0]


def _first_replicas(pool: ModelEntry) -> int:
    return max(1, pool.first_replicas)


def _sum(amounts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for amount in amounts:
        total.update(amount)
    return dict(total)


def _limits_of_growth() -> dict[str, float]:
    """The cluster's resources at its largest, or nothing if no autoscaler can add nodes."""
    limits, present = ray_internals.autoscaler_limits(), total_resources()
    can_grow = any(amount > present.get(name, 0) for name, amount in limits.items())
    return limits if can_grow else {}


def _counted(amount: float, name: str) -> str:
    if name == "memory":
        return f"{readable_size(int(amount))} of memory"
    return f"{amount:g} {name}{'s' * (amount != 1 and name in ('CPU', 'GPU'))}"
