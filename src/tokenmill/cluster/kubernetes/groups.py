"""The worker groups: which workers share a pod, and how large that pod is."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence

from tokenmill.catalog.schema import ModelEntry
from tokenmill.cluster.kubernetes import pods
from tokenmill.cluster.kubernetes.pods import NAME, Json
from tokenmill.cluster.naming import digest
from tokenmill.contracts.errors import ConfigError

# Serve's max_replicas is the real bound. KubeRay does not pass a change of a group's bounds on
# to a running cluster, so a tight one would hold a model at its first size.
_MOST_PODS = 10000
# Python, Ray's client and the libraries of one worker, which its `memory` does not count.
_PROCESS_BYTES = 512 * 2**20
# The raylet and Ray's agents.
_NODE_BYTES = 512 * 2**20
# Ray ends workers once this share of a pod's memory is in use.
_USABLE_SHARE = 0.95
# KubeRay puts these names into a shell command.
_RESOURCE_NAME = re.compile(r"[\w.:/-]+")
_PIN_PREFIX = f"{NAME}-group-"


def pinned(entry: ModelEntry) -> ModelEntry:
    """A copy of the entry whose pools each ask for a resource that only their group has.

    Ray would otherwise put a small model on any pod that it fits, such as one with a GPU.
    """

    def with_pin(pool: ModelEntry) -> dict[str, float]:
        for name in pool.resources:
            if not _RESOURCE_NAME.fullmatch(name):
                raise ConfigError(
                    f"On Kubernetes a resource's name takes letters, digits and _.:/-, "
                    f"unlike {name!r} of {entry.name}."
                )
        return pool.resources | {_PIN_PREFIX + _group_name(pool): 1.0}

    pools = entry.pools
    update: dict[str, object] = {"resources": with_pin(pools["decode"])}
    if entry.prefill is not None:
        update["prefill"] = entry.prefill.model_copy(
            update={"resources": with_pin(pools["prefill"])}
        )
    return entry.model_copy(update=update)


def worker_groups(entries: Sequence[ModelEntry], image: str) -> list[Json]:
    """The groups of pinned entries, in order, since KubeRay can only append one while it runs."""
    alike: defaultdict[str, list[ModelEntry]] = defaultdict(list)
    for entry in entries:
        for pool in entry.pools.values():
            alike[_group_name(pool)].append(pool)
    return [_group(name, pools, image) for name, pools in alike.items()]


def _group_name(pool: ModelEntry) -> str:
    """The name of a pool's worker group. Pools whose pods are alike share a group."""
    resources = {
        name: float(amount)
        for name, amount in pool.worker_resources.items()
        if not name.startswith(_PIN_PREFIX)
    }
    strategy = pool.placement_strategy if pool.workers > 1 else None
    shape = digest(resources, _workers_a_pod(pool), strategy)
    return f"{'gpu' if pool.gpus else 'cpu'}-{shape[:8]}"


def _workers_a_pod(pool: ModelEntry) -> int:
    """Ray takes a pod for a node, and Kubernetes gives a pod only whole GPUs."""
    together = pool.workers if pool.placement_strategy == "STRICT_PACK" else 1
    return max(together, _workers_a_gpu(pool))


def _workers_a_gpu(pool: ModelEntry) -> int:
    return int(1 / pool.gpus + 1e-6) if 0 < pool.gpus < 1 else 1


def _group(name: str, pools: Sequence[ModelEntry], image: str) -> Json:
    first = pools[0]
    workers = _workers_a_pod(first)
    held = {
        key: math.ceil(workers * amount - 1e-6) for key, amount in first.worker_resources.items()
    }
    cpus, gpus, memory = max(1, held.pop("CPU", 0)), held.pop("GPU", 0), held.pop("memory")
    if 0 < first.gpus < 1:
        gpus = math.ceil(workers / _workers_a_gpu(first))  # A worker cannot span two GPUs.
    # With `num_workers: 1`, the ranks are child processes of that worker.
    processes = workers * max(pool.shards * pool.stages // pool.workers for pool in pools)
    used = memory + processes * _PROCESS_BYTES + _NODE_BYTES + pods.OBJECT_STORE_BYTES

    template = pods.worker_template(image, cpus, math.ceil(used / _USABLE_SHARE), gpus)
    if first.workers > 1 and first.placement_strategy != "STRICT_PACK":
        template["spec"]["affinity"] = _affinity(name, first.placement_strategy)
    parameters = {
        "num-cpus": str(cpus),
        "num-gpus": str(gpus),
        "memory": str(memory),
        "resources": f"'{json.dumps(held, sort_keys=True)}'",
    }
    return {
        "groupName": name,
        "replicas": math.ceil(sum(pool.workers * pool.first_replicas for pool in pools) / workers),
        "minReplicas": 0,
        "maxReplicas": _MOST_PODS,
        "rayStartParams": pods.START_PARAMETERS | parameters,
        "template": template,
    }


def _affinity(group: str, strategy: str) -> Json:
    """Ray places workers on pods, so the strategy must also place the pods on machines."""
    term = {
        "labelSelector": {"matchLabels": {"ray.io/group": group}},
        "matchLabelKeys": ["ray.io/cluster"],
        "topologyKey": "kubernetes.io/hostname",
    }
    if strategy == "STRICT_SPREAD":
        return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    wish = {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 100, "podAffinityTerm": term}
        ]
    }
    return {"podAffinity" if strategy == "PACK" else "podAntiAffinity": wish}
