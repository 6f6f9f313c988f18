"""The builders that a Serve config imports. Manifests for Kubernetes name them by this path."""

from typing import Any

from tokenmill.cluster.deployments import bind_deployment, model_app
from tokenmill.cluster.naming import digest
from tokenmill.cluster.ray_internals import ON_HEAD, REPLICA_VARIABLES

__all__ = ["ingress_app", "ingress_version", "model_app"]


def ingress_app(settings: dict[str, Any]) -> Any:
    """`settings` has the fields of ServerSettings, and the number of "replicas"."""
    from tokenmill.cluster.ingress import Ingress

    actor = {"num_cpus": 0, "resources": ON_HEAD, "runtime_env": {"env_vars": REPLICA_VARIABLES}}
    return bind_deployment(
        Ingress,
        settings,
        ingress_version(settings),
        ray_actor_options=actor,
        num_replicas=settings.get("replicas", 1),
        max_surge_percent=100,
    )


def ingress_version(settings: dict[str, Any]) -> str:
    """A digest of the address, since only a change of that needs a new process."""
    return digest(settings.get("host"), settings.get("port"))
