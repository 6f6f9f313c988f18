"""Our applications in Ray Serve's terms. A Serve config, as on Kubernetes, imports these too."""

import warnings
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy, RequestRouterConfig

from tokenmill.catalog.reading import entry_of
from tokenmill.catalog.schema import ModelEntry
from tokenmill.cluster.naming import DEPLOYMENT, digest, version_of

SECONDS_TO_DRAIN = 300

# Each of Serve's extra threads would add a hand-over to every token.
_VARIABLES = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
}
_COMMON = {
    "name": DEPLOYMENT,
    "health_check_period_s": 2,
    "health_check_timeout_s": 30,
    "graceful_shutdown_wait_loop_s": 0.5,
    "graceful_shutdown_timeout_s": SECONDS_TO_DRAIN,
    "max_constructor_retry_count": 1,
    "logging_config": {"enable_access_log": False},
}


def model_app(arguments: dict[str, Any]) -> Any:
    """With "surges", old replicas serve until new ones are ready. Without, requests wait.

    With "waits", a model that may have no replica gets its first only for a request.
    """
    from tokenmill.cluster.replica import Replica

    entry = entry_of(arguments["entry"])
    router = RequestRouterConfig(
        request_router_class="tokenmill.cluster.routing:PrefixRouter", max_backoff_s=0.1
    )
    return _bound(
        Replica,
        entry.model_dump(mode="json"),
        version_of(entry),
        max_ongoing_requests=entry.most_ongoing,
        max_surge_percent=50 if arguments.get("surges", True) else 0,
        request_router_config=router,
        ray_actor_options=_actor_options(entry),
        **_scale(entry, arguments.get("waits", False)),
        **_placement_group(entry),
    )


def ingress_app(settings: dict[str, Any], surges: bool = False) -> Any:
    from tokenmill.cluster.ingress import Ingress

    on_head = {"node:__internal_head__": 0.001}
    actor = {"num_cpus": 0, "resources": on_head, "runtime_env": {"env_vars": _VARIABLES}}
    options = {"ray_actor_options": actor, "max_surge_percent": 100 if surges else 0}
    return _bound(Ingress, settings, ingress_version(settings), **options)


def ingress_version(settings: dict[str, Any]) -> str:
    """Only a new address needs a new process."""
    return digest(settings.get("host"), settings.get("port"))


def _bound(kind: type, config: dict[str, Any], version: str, **options: Any) -> Any:
    posted = {"config": config, "version": version}
    deployment = serve.deployment(kind, user_config=posted, **_COMMON, **options)
    # Serve would make up a version, and so restart the replicas for any change.
    return deployment.options(version=version, _internal=True).bind(config, version)


def _actor_options(entry: ModelEntry) -> dict[str, Any]:
    variables = _VARIABLES | {"OMP_NUM_THREADS": str(entry.worker_threads)}
    variables |= entry.runtime_env.get("env_vars", {})
    options = {
        "num_cpus": entry.worker_cpus,
        "num_gpus": entry.gpus,
        "resources": entry.resources,
        "runtime_env": entry.runtime_env | {"env_vars": variables},
    }
    return options if entry.memory is None else options | {"memory": int(entry.memory)}


def _placement_group(entry: ModelEntry) -> dict[str, Any]:
    if entry.workers == 1:
        return {}
    bundles = [entry.worker_resources] * entry.workers
    return {
        "placement_group_bundles": bundles,
        "placement_group_strategy": entry.placement_strategy,
    }


def _scale(entry: ModelEntry, waits: bool) -> dict[str, Any]:
    if (scaling := entry.autoscaling) is None:
        return {"num_replicas": entry.first_replicas}
    factor = scaling.smoothing_factor
    fields = scaling.model_dump(exclude={"smoothing_factor"}) | {
        "initial_replicas": scaling.min_replicas if waits else scaling.first_replicas,
        "target_ongoing_requests": scaling.target_ongoing_requests or entry.batch_size,
        "look_back_period_s": max(scaling.look_back_period_s, 1.5 * scaling.metrics_interval_s),
        "upscaling_factor": factor,
        "downscaling_factor": factor,
        "policy": AutoscalingPolicy(policy_function="tokenmill.cluster.scaling:wanted_replicas"),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of metrics_interval_s.
        return {"autoscaling_config": AutoscalingConfig(**fields)}
