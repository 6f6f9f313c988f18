"""Every use of Ray beyond its PublicAPI: private names, DeveloperAPI, switches and file layouts.

Each says why no public interface does the job. tests/cluster/test_ray_internals.py checks them
against the installed Ray, and that no other file has such a use. Ray is imported late here,
because it reads its variables as it is imported.
"""

import ipaddress
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

# A resource that only the head has. Nodes carry no label that tells it from the others.
ON_HEAD = {"node:__internal_head__": 0.001}
# Prefixes of the resources that Ray defines for itself.
OWN_RESOURCES = ("node:", "object_store_memory", "bundle_group", "accelerator_type:")

# `ray start --block` gives no other sign that it is ready.
START_MODULE = "ray.scripts.scripts"
STARTED_TEXT = "Ray runtime started"

# A Ray that lacks one of these switches is slower, and still correct.
REPLICA_VARIABLES = {
    # Each of Serve's extra threads would add a hand-over to every token.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
}
LOCAL_CLUSTER_VARIABLES = {
    # Despite its name, this is what keeps Ray on loopback on any system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Workers that are started ahead lack a model's environment, and would only cost memory.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Ray's housekeeping shares the models' cores here, and a paused thread holds up the rest.
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}


class Node(NamedTuple):
    id: str
    address: str
    is_alive: bool
    resources: dict[str, float]
    serve_logs: Path


def nodes() -> list[Node]:
    """The cluster's nodes. Ray's state API would need the dashboard, which a cluster may lack."""
    import ray

    return [
        Node(
            id=node["NodeID"],
            address=node["NodeManagerAddress"],
            is_alive=node["Alive"],
            resources=node["Resources"],
            serve_logs=Path(node["RayletSocketName"]).parent.parent / "logs" / "serve",
        )
        for node in ray.nodes()
    ]


def own_address() -> str:
    """The IP address by which other nodes reach this one. The runtime context has only its id."""
    import ray

    return str(ray.util.get_node_ip_address())


def free_resources() -> list[dict[str, float]]:
    """The free resources of each live node. No public call gives them node by node."""
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())


def autoscaler_limits() -> dict[str, float]:
    """The resources of the cluster at its largest. Empty without an autoscaler."""
    from ray._private.state import state

    return state.get_max_resources_from_cluster_config() or {}


def serve_applications() -> dict[str, Any]:
    """The applications of Serve's `GET /api/serve/applications/`, without the dashboard.

    `serve.status()` lacks their settings, their wanted replicas and each replica's node.
    """
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return {} if client is None else dict(client.get_serve_details()["applications"])


def submit_applications(apps: Mapping[str, Any]) -> None:
    """Deploy without waiting. `serve.run` would wait, without a limit, for a placed replica."""
    from ray import serve

    targets = [serve.RunTarget(app, name, route_prefix=None) for name, app in apps.items()]
    serve.run_many(
        targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )


def with_version(deployment: Any, version: str) -> Any:
    """Make a deployment's replicas restart only for a new version, and not for every change.

    The public way is a Serve config, which needs the dashboard and deletes what it does not list.
    """
    return deployment.options(version=version, _internal=True)


def own_replica_id() -> str:
    """The calling replica's id, as Serve's status and its request router give it."""
    from ray import serve

    return str(serve.get_replica_context().replica_id.unique_id)


def replica_id_of(replica_id: Any) -> str:
    """The id that `own_replica_id` gives, from a request router's ReplicaID."""
    return str(replica_id.unique_id)


def replica_log_files(folder: Path, app: str) -> dict[str, Path]:
    """An application's log files, by replica id. `folder` is a node's `serve_logs`."""
    return {path.stem.rpartition("_")[2]: path for path in folder.glob(f"replica_{app}_*.log")}


def keep_replica_on_loopback() -> None:
    """Serve gives each replica a port on every interface, and has no setting for that."""
    address = own_address()
    if ipaddress.ip_address(address).is_loopback:
        from ray.serve._private import replica

        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{address}:0")
