"""The pod templates of the head and the workers. KubeRay adds the commands and /dev/shm."""

import math
from collections.abc import Mapping
from typing import Any

from tokenmill.system import variables

Json = dict[str, Any]

NAME = "tokenmill"
CLAIM = f"{NAME}-models"
CACHE = "/cache"
LABELS = {"app.kubernetes.io/name": NAME}
# KubeRay's services select pods by their app.kubernetes.io/name, which must stay its own.
POD_LABELS = {"app.kubernetes.io/part-of": NAME}
# KubeRay would put the metrics on 8080.
RAY_PORTS = {"gcs-server": 6379, "dashboard": 8265, "metrics": 8266}
AGENT_PORT = 52365
SECONDS_TO_DRAIN = 300
"""How long Serve lets the requests of a stopping replica go on."""
# Only requests travel through the object store. By default it takes 30% of the pod's memory.
OBJECT_STORE_BYTES = 256 * 2**20
START_PARAMETERS = {
    "metrics-export-port": str(RAY_PORTS["metrics"]),
    "object-store-memory": str(OBJECT_STORE_BYTES),
}
CONTAINER_SECURITY = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}

_POD_SECURITY = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "fsGroup": 1000,
    # By default each start of a pod would change the owner of every cached file.
    "fsGroupChangePolicy": "OnRootMismatch",
    "seccompProfile": {"type": "RuntimeDefault"},
}
_VARIABLES = {
    "HF_HOME": f"{CACHE}/huggingface",
    "MODELSCOPE_CACHE": f"{CACHE}/modelscope",
    variables.HOME.name: f"{CACHE}/tokenmill",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# The head runs Ray's control processes, its dashboard and Serve's controller.
_HEAD_BYTES = 3584 * 2**20
_INGRESS_BYTES = 512 * 2**20
_SECONDS_TO_LEAVE_HEAD = 30
_SECONDS_TO_REPLACE = 300
_SECONDS_TO_EXIT = 30
_GPU = "nvidia.com/gpu"


def head_group(image: str, port: int, ingresses: int) -> Json:
    services = (f"{NAME}-serve-svc", f"{NAME}-head-svc")
    # Kubernetes fills in the namespace, which only `kubectl apply` decides.
    domains = (
        "",
        ".$(POD_NAMESPACE)",
        ".$(POD_NAMESPACE).svc",
        ".$(POD_NAMESPACE).svc.cluster.local",
    )
    hosts = ",".join(service + domain for service in services for domain in domains)
    memory = _HEAD_BYTES + ingresses * _INGRESS_BYTES
    template = _template("ray-head", image, 1 + ingresses, memory, _SECONDS_TO_LEAVE_HEAD)
    # The loss of the head ends the cluster.
    template["metadata"]["annotations"] = {
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"
    }
    container = template["spec"]["containers"][0]
    container["ports"] = _ports(RAY_PORTS | {"serve": port})
    container["env"] += [
        {"name": "POD_NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        {"name": variables.ALLOW_HOSTS.name, "value": hosts},
    ]
    parameters = START_PARAMETERS | {"num-cpus": "0", "num-gpus": "0"}
    # KubeRay deploys through the dashboard. Unless it is asked for, Ray runs on when it fails.
    parameters["include-dashboard"] = "true"
    return {"rayStartParams": parameters, "template": template}


def worker_template(image: str, cpus: int, memory: int, gpus: int) -> Json:
    template = _template("ray-worker", image, cpus, memory, _SECONDS_TO_REPLACE + SECONDS_TO_DRAIN)
    spec, container = template["spec"], template["spec"]["containers"][0]
    spec["automountServiceAccountToken"] = False
    container["ports"] = _ports({"metrics": RAY_PORTS["metrics"]})
    if gpus:
        for amounts in container["resources"].values():
            amounts[_GPU] = str(gpus)
        spec["tolerations"] = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
    return template


def quantity(size: int) -> str:
    mebibytes = math.ceil(size / 2**20)
    return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"


def _template(name: str, image: str, cpus: int, memory: int, seconds_to_leave: int) -> Json:
    """On SIGTERM Ray drains the node, for `seconds_to_leave` at most."""
    variables = _VARIABLES | {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(seconds_to_leave)}
    # The probes ask Ray: KubeRay deploys the ingress only to a head that is ready, and its own
    # probe of a worker would wait for Serve's proxy.
    health = {"path": "/api/healthz", "port": AGENT_PORT}
    probe = {"httpGet": health, "periodSeconds": 5, "timeoutSeconds": 5}
    container = {
        "name": name,
        "image": image,
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "envFrom": [{"secretRef": {"name": NAME}}],
        "resources": {
            "requests": {"cpu": str(cpus), "memory": quantity(memory)},
            # An engine keeps all of its threads busy, so Ray's own work would get it throttled.
            "limits": {"cpu": str(cpus + 1), "memory": quantity(memory)},
        },
        "securityContext": CONTAINER_SECURITY,
        "volumeMounts": [{"name": "models", "mountPath": CACHE}],
        "startupProbe": probe | {"failureThreshold": 60},
        "readinessProbe": probe | {"failureThreshold": 6},
        "livenessProbe": probe | {"failureThreshold": 24},
    }
    spec = {
        "terminationGracePeriodSeconds": seconds_to_leave + _SECONDS_TO_EXIT,
        "securityContext": _POD_SECURITY,
        "containers": [container],
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": CLAIM}}],
    }
    return {"metadata": {"labels": POD_LABELS}, "spec": spec}


def _ports(numbers: Mapping[str, int]) -> list[Json]:
    return [{"name": name, "containerPort": number} for name, number in numbers.items()]
