"""The cluster's status and metrics, gathered without a call to any replica."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from tokenmill.api.metrics import EngineMetrics, LabelledMetrics
from tokenmill.cluster import ray_internals, shared_state
from tokenmill.cluster.resources import free_resources, total_resources
from tokenmill.cluster.serve_state import App
from tokenmill.engine.counters import Histogram
from tokenmill.server.registry.status import (
    Memory,
    ModelStatus,
    NodeStatus,
    PoolStatus,
    Resource,
    Status,
    counters_of,
)


def metrics_of(models: Mapping[str, App]) -> LabelledMetrics:
    return [
        ({"model": name, "replica": replica, "pool": pool}, _engine_metrics(report))
        for name, model in models.items()
        for pool, app in (("decode", model), ("prefill", model.prefill))
        if app is not None
        for replica, report in _reports_of(app).items()
    ]


def status_of(apps: Mapping[str, App], is_served: bool = True) -> Status:
    models, memory = [], 0
    for app in apps.values():
        decode, decode_memory = _pool_status(app)
        prefill, prefill_memory = (None, 0) if app.prefill is None else _pool_status(app.prefill)
        memory += decode_memory + prefill_memory
        status = ModelStatus(
            name=app.entry.name,
            adapters=list(app.entry.lora),
            facts=app.facts,
            app=app.entry.predict.app,
            prefill=prefill,
            **dict(decode),
        )
        models.append(status)
    free = free_resources()
    resources = {
        name: Resource(used=round(amount - free.get(name, 0), 4), total=amount)
        for name, amount in _shown(total_resources()).items()
    }
    return Status(
        models=models,
        memory=Memory(used=memory, budget=None),
        nodes=list(map(_node, ray_internals.nodes())),
        resources=resources,
        url=shared_state.call("url") if is_served else None,
    )


def _pool_status(app: App) -> tuple[PoolStatus, int]:
    """A pool's status, and the resident bytes of its replicas."""
    reports = _reports_of(app).values()
    counters: Counter[str] = Counter()
    for report in reports:
        counters.update(counters_of(_engine_metrics(report)))
    status = PoolStatus(
        state=app.state,
        error=app.error,
        open_requests=sum(report["requests"] for report in reports),
        counters=dict(counters),
        replicas=app.running,
        wanted_replicas=app.wanted_replicas,
        replica_details=app.replicas,
    )
    return status, sum(report["memory"] for report in reports)


def _reports_of(app: App) -> dict[str, Any]:
    """The latest metrics of each replica of an application, by replica id."""
    posted = shared_state.call("get", [(app.name, f"report/{one.id}") for one in app.replicas])
    pairs = zip(app.replicas, posted, strict=True)
    return {replica.id: report for replica, report in pairs if report is not None}


def _engine_metrics(report: Mapping[str, Any]) -> EngineMetrics:
    histograms = {name: Histogram(**fields) for name, fields in report["histograms"].items()}
    return EngineMetrics(report["metrics"], histograms)


def _node(node: ray_internals.Node) -> NodeStatus:
    return NodeStatus(
        id=node.id, address=node.address, is_alive=node.is_alive, resources=_shown(node.resources)
    )


def _shown(resources: Mapping[str, float]) -> dict[str, float]:
    return {
        name: amount
        for name, amount in sorted(resources.items())
        if not name.startswith(ray_internals.OWN_RESOURCES) and "_group_" not in name
    }
