"""The cluster's status and metrics, gathered without a call to any replica."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import ray

from tokenmill.api.metrics import EngineMetrics
from tokenmill.cluster import board
from tokenmill.cluster.naming import INGRESS_APP
from tokenmill.cluster.serve_state import App
from tokenmill.engine.histogram import Histogram
from tokenmill.server.models.status import (
    Memory,
    ModelStatus,
    NodeStatus,
    Resource,
    Status,
    counters_of,
)

# Ray's own, which no entry asks for.
_HIDDEN_RESOURCES = ("node:", "object_store_memory", "bundle_group", "accelerator_type:")


def reports_of(app: App) -> dict[str, Any]:
    """What each of its replicas has last posted, by their ids."""
    posted = {one.id: board.read(app.name, f"report/{one.id}") for one in app.replicas}
    return {replica: report for replica, report in posted.items() if report is not None}


def metrics_of(report: Mapping[str, Any]) -> EngineMetrics:
    histograms = {name: Histogram(**fields) for name, fields in report["histograms"].items()}
    return EngineMetrics(report["metrics"], histograms)


def status_of(apps: Mapping[str, App], is_served: bool = True) -> Status:
    models, memory = [], 0
    for app in apps.values():
        reports = reports_of(app).values()
        memory += sum(report["memory"] for report in reports)
        counters: Counter[str] = Counter()
        for report in reports:
            counters.update(counters_of(metrics_of(report)))
        status = ModelStatus(
            name=app.entry.name,
            adapters=list(app.entry.lora),
            state=app.state,
            error=app.error,
            open_requests=sum(report["requests"] for report in reports),
            facts=app.facts,
            counters=dict(counters),
            app=app.entry.predict.app,
            replicas=app.running,
            wanted_replicas=app.wanted_replicas,
            replica_details=app.replicas,
        )
        models.append(status)
    total, free = ray.cluster_resources(), ray.available_resources()
    resources = {
        name: Resource(used=round(amount - free.get(name, 0), 4), total=amount)
        for name, amount in _shown(total).items()
    }
    return Status(
        models=models,
        memory=Memory(used=memory, budget=None),
        nodes=list(map(_node, ray.nodes())),
        resources=resources,
        url=board.read(INGRESS_APP, "url") if is_served else None,
    )


def _node(node: Mapping[str, Any]) -> NodeStatus:
    return NodeStatus(
        id=node["NodeID"],
        address=node["NodeManagerAddress"],
        is_alive=node["Alive"],
        resources=_shown(node["Resources"]),
    )


def _shown(resources: Mapping[str, float]) -> dict[str, float]:
    return {
        name: amount
        for name, amount in sorted(resources.items())
        if not name.startswith(_HIDDEN_RESOURCES) and "_group_" not in name
    }
