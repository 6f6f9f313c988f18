"""What `GET /status` reports."""

from typing import Literal

from pydantic import Field

from tokenmill.api.facts import ModelFacts
from tokenmill.api.metrics import EngineMetrics
from tokenmill.api.openai.results import Result

State = Literal["unloaded", "loading", "ready", "updating", "unloading", "failed"]

_TOTALS = (
    *("prompt_tokens", "cached_tokens", "prefill_tokens", "decode_tokens", "finished_requests"),
    *("remote_prefills", "remote_prefill_failures"),
)
_LEVELS = (
    "running_sequences",
    "waiting_sequences",
    "kv_cache_used_tokens",
    "kv_cache_capacity_tokens",
    "reserved_pages",
)


class ReplicaStatus(Result):
    id: str
    state: str
    node: str | None


class PoolStatus(Result):
    state: State
    error: str | None = None
    open_requests: int = 0
    counters: dict[str, float] = Field(default_factory=dict)
    replicas: int
    """How many are running."""
    wanted_replicas: int | None = None
    replica_details: list[ReplicaStatus] = Field(default_factory=list)


class ModelStatus(PoolStatus):
    """Where a model has a prefill pool, the inherited fields are those of its decode pool."""

    name: str
    adapters: list[str]
    waiting_requests: int = 0
    """Those that no engine has yet. They wait for a load, or in a cluster's ingress."""
    unloads_at: float | None = None
    """In seconds since 1970, if it is idle and will be unloaded."""
    facts: ModelFacts | None = None
    app: str
    prefill: PoolStatus | None = None


class NodeStatus(Result):
    id: str
    address: str
    is_alive: bool
    resources: dict[str, float]


class Resource(Result):
    used: float
    total: float


class Memory(Result):
    used: int
    budget: int | None


class Status(Result):
    """Only a cluster has nodes, resources and a URL."""

    models: list[ModelStatus]
    memory: Memory
    nodes: list[NodeStatus] = Field(default_factory=list)
    resources: dict[str, Resource] = Field(default_factory=dict)
    url: str | None = None


def counters_of(metrics: EngineMetrics) -> dict[str, float]:
    counters = {name: metrics[f"{name}_sum"] for name in _TOTALS}
    counters |= {name: metrics[name] for name in _LEVELS}
    for name, histogram in metrics.histograms.items():
        counters[f"{name}_seconds"] = histogram.seconds
        counters[f"{name}_count"] = sum(histogram.counts)
    return counters
