"""A RayService for the entries, with its volume and its network policy."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from tokenmill.catalog.schema import ModelEntry
from tokenmill.cluster.kubernetes import pods
from tokenmill.cluster.kubernetes.groups import pinned, worker_groups
from tokenmill.cluster.kubernetes.pods import LABELS, NAME, Json
from tokenmill.cluster.kubernetes.worker_memory import needs_of
from tokenmill.cluster.naming import INGRESS_APP, app_of
from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.system.progress import readable_size

logger = logging.getLogger(__name__)

PORT = 8080
STORAGE = 100 * 2**30
# The oldest Ray that tokenmill runs on. KubeRay reads it only to tell which features Ray has.
RAY_VERSION = "2.60.0"
# Ray's ports: its client server, workers, autoscaler's and dashboard's metrics, and agent.
_OTHER_RAY_PORTS = (range(10001, 20000), (44217, 44227, pods.AGENT_PORT))
# KubeRay and kubectl read YAML in Go, where `n` is false and `1e3` is a number.
_NO_TEXT_IN_GO = re.compile(r"[yYnN]|[-+.0-9].*")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        if "\n" in value:
            style = "|"
        elif tag.endswith(":str") and _NO_TEXT_IN_GO.fullmatch(value):
            style = "'"
        return super().represent_scalar(tag, value, style)


def manifest(
    entries: Sequence[ModelEntry], settings: Mapping[str, Any], image: str, storage: int = STORAGE
) -> str:
    """`settings` are the ingress's, and `storage` is the bytes of the models' volume."""
    ingress = {"host": "0.0.0.0", "port": PORT, **settings}
    _check_address(ingress["host"], port := ingress["port"])
    entries = [pinned(entry) for entry in _with_memory(entries, storage)]
    cluster = {
        "rayVersion": RAY_VERSION,
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": True,
        "autoscalerOptions": {"version": "v2", "securityContext": pods.CONTAINER_SECURITY},
        "headGroupSpec": pods.head_group(image, port, ingress.get("replicas", 1)),
        "workerGroupSpecs": worker_groups(entries, image),
    }
    # KubeRay's service selects the workers too. Only the head has a port of this name.
    service_port = {"name": "serve", "port": port, "targetPort": "serve"}
    service = {
        "rayClusterDeletionDelaySeconds": pods.SECONDS_TO_DRAIN,
        "serveService": {"spec": {"ports": [service_port]}},
        "serveConfigV2": _serve_config(entries, ingress),
        "rayClusterConfig": cluster,
    }
    claim = {
        "accessModes": ["ReadWriteMany"],
        "resources": {"requests": {"storage": pods.quantity(storage)}},
    }
    documents = [
        _object("ray.io/v1", "RayService", NAME, service),
        _object("v1", "PersistentVolumeClaim", pods.CLAIM, claim),
        _object("networking.k8s.io/v1", "NetworkPolicy", NAME, _network_policy(port)),
    ]
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False)


def _object(version: str, kind: str, name: str, spec: Json) -> Json:
    metadata = {"name": name, "labels": LABELS}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def _check_address(host: str, port: int) -> None:
    if host not in ("0.0.0.0", "::"):
        raise ConfigError(f"On Kubernetes --host must be 0.0.0.0 or ::, not {host}. Leave it out.")
    if port < 1024:
        raise ConfigError("On Kubernetes --port must be 1024 or more, as the pods are not root.")
    if any(port in ports for ports in (pods.RAY_PORTS.values(), *_OTHER_RAY_PORTS)):
        raise ConfigError(f"Ray uses the port {port} in the head's pod. Choose another --port.")


def _with_memory(entries: Sequence[ModelEntry], storage: int) -> list[ModelEntry]:
    """A pod needs a memory limit, so an entry that gives no `memory` gets its model's."""
    sized, stored = [], {}
    for entry in entries:
        if os.path.exists(entry.model) and not entry.model.startswith(f"{pods.CACHE}/"):
            logger.warning("%s is a local path, which the image must have too.", entry.model)
        if entry.memory is None:
            try:
                needs = needs_of(entry)
            except ModelLoadError as error:
                raise ConfigError(
                    f"{entry.name} has no `memory` in its entry, and its pods cannot be sized "
                    f"from the model: {error}"
                ) from None
            stored[entry.model, entry.quantization] = needs.storage
            entry = entry.model_copy(update={"memory": needs.worker_memory})
        sized.append(entry)
    if (total := sum(stored.values())) > storage:
        raise ConfigError(
            f"The models take {readable_size(total)} on disk, and their volume has "
            f"{readable_size(storage)}. Give a larger --storage."
        )
    return sized


def _serve_config(entries: Sequence[ModelEntry], ingress: Mapping[str, Any]) -> str:
    def application(name: str, builder: str, arguments: Mapping[str, Any]) -> Json:
        path = f"tokenmill.cluster.apps:{builder}"
        return {"name": name, "import_path": path, "route_prefix": None, "args": dict(arguments)}

    applications = [application(INGRESS_APP, "ingress_app", ingress)]
    for entry in entries:
        fields = entry.model_dump(mode="json", exclude_defaults=True)
        for pool in entry.pools:
            arguments = {"entry": fields, "pool": pool}
            applications.append(application(app_of(entry.name, pool), "model_app", arguments))
    # The ingress takes the place of Serve's proxy, and answers KubeRay's health check for it.
    config = {"proxy_location": "Disabled", "applications": applications}
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False)


def _network_policy(port: int) -> Json:
    """Ranks do not encrypt, and torch.distributed admits anyone. A token guards the dashboard."""
    own = {"matchLabels": pods.POD_LABELS}
    open_ports = (port, pods.RAY_PORTS["dashboard"], pods.RAY_PORTS["metrics"])
    return {
        "podSelector": own,
        "policyTypes": ["Ingress"],
        "ingress": [
            {"from": [{"podSelector": own}]},
            {"ports": [{"port": number} for number in open_ports]},
        ],
    }
