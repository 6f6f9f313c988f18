"""A KubeRay RayService for the entries. This needs no Ray."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from tokenmill.catalog.schema import ModelEntry
from tokenmill.cluster.naming import INGRESS_APP, app_of

Json = dict[str, Any]

NAME = "tokenmill"
# KubeRay expects Serve's own proxy on 8000.
PORT = 8080
_CACHE = "/cache"
_USUAL_MEMORY = 8 * 2**30
_HEAD_LIMITS = {"cpu": "2", "memory": "4Gi"}
_NODE_HEALTH = {"path": "/api/local_raylet_healthz", "port": 52365}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def manifest(entries: Sequence[ModelEntry], settings: Mapping[str, Any], image: str) -> str:
    """The head takes its keys from the secret of this name."""
    hosts = [f"{NAME}-head-svc", *settings.get("allow_hosts", ())]
    ingress = {"host": "0.0.0.0", "port": PORT, **settings, "allow_hosts": hosts}
    cluster = {
        "enableInTreeAutoscaling": True,
        "headGroupSpec": _head(image, ingress["port"]),
        "workerGroupSpecs": _worker_groups(entries, image),
    }
    service = {
        "apiVersion": "ray.io/v1",
        "kind": "RayService",
        "metadata": {"name": NAME},
        "spec": {"serveConfigV2": serve_config(entries, ingress), "rayClusterConfig": cluster},
    }
    claim = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": f"{NAME}-models"},
        "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "100Gi"}}},
    }
    return yaml.dump_all([service, claim], Dumper=_Dumper, sort_keys=False)


def serve_config(entries: Sequence[ModelEntry], ingress: Mapping[str, Any]) -> str:
    def application(name: str, builder: str, arguments: Mapping[str, Any]) -> Json:
        path = f"tokenmill.cluster.apps:{builder}"
        return {"name": name, "import_path": path, "route_prefix": None, "args": dict(arguments)}

    applications = [application(INGRESS_APP, "ingress_app", ingress)]
    for entry in entries:
        fields = entry.model_dump(mode="json", exclude_defaults=True)
        applications.append(application(app_of(entry.name), "model_app", {"entry": fields}))
    return yaml.dump({"applications": applications}, Dumper=_Dumper, sort_keys=False)


def _head(image: str, port: int) -> Json:
    ports = {"gcs-server": 6379, "dashboard": 8265, "serve": 8000, "api": port}
    pod = _pod("ray-head", image, _HEAD_LIMITS)
    pod["spec"]["containers"][0] |= {
        "ports": [{"name": name, "containerPort": number} for name, number in ports.items()],
        "envFrom": [{"secretRef": {"name": NAME}}],
    }
    return {"rayStartParams": {"num-cpus": "0"}, "template": pod}


def _worker_groups(entries: Sequence[ModelEntry], image: str) -> list[Json]:
    """A pod holds one worker, and models whose workers are alike share a group."""
    alike: defaultdict[str, list[ModelEntry]] = defaultdict(list)
    for entry in entries:
        alike[json.dumps(entry.worker_resources, sort_keys=True)].append(entry)
    return [_worker_group(f"workers-{n}", same, image) for n, same in enumerate(alike.values())]


def _worker_group(name: str, entries: Sequence[ModelEntry], image: str) -> Json:
    first = entries[0]
    cpus, gpus = max(1, math.ceil(first.worker_cpus)), math.ceil(first.gpus)
    # A third of a pod's memory goes to Ray's own processes and its object store.
    limits = {"cpu": str(cpus), "memory": str(int(1.5 * (first.memory or _USUAL_MEMORY)))}
    parameters = {"num-cpus": str(cpus)}
    if gpus:
        limits["nvidia.com/gpu"] = str(gpus)
    if first.resources:
        parameters["resources"] = json.dumps(json.dumps(first.resources))
    fewest = sum(entry.num_workers * entry.replica_range[0] for entry in entries)
    # An update starts a new replica before it stops an old one.
    most = sum(entry.num_workers * (entry.replica_range[1] + 1) for entry in entries)
    return {
        "groupName": name,
        "replicas": fewest,
        "minReplicas": fewest,
        "maxReplicas": most,
        "rayStartParams": parameters,
        "template": _pod("ray-worker", image, limits),
    }


def _pod(name: str, image: str, limits: Mapping[str, str]) -> Json:
    """The probes ask Ray, not the ingress: KubeRay deploys that only to a head that is ready."""
    variables = {
        "HF_HOME": f"{_CACHE}/huggingface",
        "TOKENMILL_HOME": f"{_CACHE}/tokenmill",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    probe = {"httpGet": _NODE_HEALTH, "periodSeconds": 5, "timeoutSeconds": 5}
    container = {
        "name": name,
        "image": image,
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "resources": {"requests": dict(limits), "limits": dict(limits)},
        "volumeMounts": [{"name": "models", "mountPath": _CACHE}],
        "startupProbe": probe | {"failureThreshold": 60},
        "readinessProbe": probe | {"failureThreshold": 3},
        "livenessProbe": probe | {"failureThreshold": 12},
    }
    volume = {"name": "models", "persistentVolumeClaim": {"claimName": f"{NAME}-models"}}
    spec = {"securityContext": {"fsGroup": 1000}, "containers": [container], "volumes": [volume]}
    return {"spec": spec}
