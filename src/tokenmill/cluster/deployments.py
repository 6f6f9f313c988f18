"""Turns a pool of a model file's entry into a deployment of Ray Serve."""

import warnings
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy, RequestRouterConfig

from tokenmill.catalog.reading import entry_of
from tokenmill.catalog.schema import ModelEntry, Pool
from tokenmill.cluster.naming import DEPLOYMENT, version_of
from tokenmill.cluster.ray_internals import REPLICA_VARIABLES, with_version

SECONDS_TO_DRAIN = 300

# Long prompts take turns on a replica, so a prefill pool is routed and scaled for short queues.
_SHORT_PREFILL_QUEUE = 2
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
    """The application of one "pool" of an "entry". Serve's builders take exactly one argument.

    With "surges", an update starts the new replicas before it stops the old ones. Otherwise
    requests wait meanwhile. With "waits", an autoscaling pool starts at `min_replicas`, so that a
    pool that scales to zero starts its first replica only when a request arrives.
    """
    from tokenmill.cluster.replica import DecodeReplica, PrefillReplica

    is_prefill = arguments.get("pool") == "prefill"
    return pool_app(PrefillReplica if is_prefill else DecodeReplica, arguments)


def pool_app(kind: type, arguments: dict[str, Any]) -> Any:
    entry = entry_of(arguments["entry"])
    pool: Pool = arguments.get("pool", "decode")
    own = entry.pools[pool]
    router = RequestRouterConfig(
        request_router_class="tokenmill.cluster.routing:PrefixRouter",
        request_router_kwargs={"most_lead": _SHORT_PREFILL_QUEUE} if pool == "prefill" else {},
        max_backoff_s=0.1,
    )
    return bind_deployment(
        kind,
        entry.model_dump(mode="json"),
        version_of(entry, pool),
        max_ongoing_requests=own.most_ongoing,
        max_surge_percent=50 if arguments.get("surges", True) else 0,
        request_router_config=router,
        ray_actor_options=_actor_options(own),
        **_scale(own, pool, arguments.get("waits", False)),
        **_placement_group(own),
    )


def bind_deployment(kind: type, config: dict[str, Any], version: str, **options: Any) -> Any:
    """A change of `config` reconfigures the replicas, and a change of `version` replaces them."""
    user_config = {"config": config, "version": version}
    deployment = serve.deployment(kind, user_config=user_config, **_COMMON, **options)
    return with_version(deployment, version).bind(config, version)


def _actor_options(entry: ModelEntry) -> dict[str, Any]:
    variables = REPLICA_VARIABLES | {"OMP_NUM_THREADS": str(entry.worker_threads)}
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


def _scale(entry: ModelEntry, pool: Pool, waits: bool) -> dict[str, Any]:
    if (scaling := entry.autoscaling) is None:
        return {"num_replicas": entry.first_replicas}
    factor = scaling.smoothing_factor
    usual_target = _SHORT_PREFILL_QUEUE if pool == "prefill" else entry.batch_size
    fields = scaling.model_dump(exclude={"smoothing_factor"}) | {
        "initial_replicas": scaling.min_replicas if waits else scaling.first_replicas,
        "target_ongoing_requests": scaling.target_ongoing_requests or usual_target,
        "look_back_period_s": max(scaling.look_back_period_s, 1.5 * scaling.metrics_interval_s),
        "upscaling_factor": factor,
        "downscaling_factor": factor,
        "policy": AutoscalingPolicy(policy_function="tokenmill.cluster.scaling:wanted_replicas"),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of metrics_interval_s.
        return {"autoscaling_config": AutoscalingConfig(**fields)}
