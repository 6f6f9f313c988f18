"""What Ray Serve says is deployed. It is the only record, so the ingress may always restart."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tokenmill.api.facts import ModelFacts
from tokenmill.catalog.reading import entry_of
from tokenmill.catalog.schema import ModelEntry
from tokenmill.cluster import shared_state
from tokenmill.cluster.naming import DEPLOYMENT, INGRESS_APP, MODEL_PREFIX, PREFILL_PREFIX, app_of
from tokenmill.cluster.ray_internals import serve_applications
from tokenmill.server.registry.status import ReplicaStatus, State

# A replica is "updating" while Serve reconfigures it, and "pending_migration" while it serves on a
# node that is being drained.
_STATES_WITH_MODEL = ("running", "updating", "pending_migration")

_last_seen: dict[str, Any] = {}


@dataclass(frozen=True)
class App:
    """One Serve application: a model's pool of replicas, or the ingress."""

    name: str
    status: str
    message: str
    config: dict[str, Any]
    """The entry of a model, or the settings of the ingress."""
    version: str
    wanted_replicas: int
    replicas: list[ReplicaStatus]
    failure: dict[str, Any] | None
    """Why a replica of this version could not start, if none has started since."""
    facts: ModelFacts | None
    prefill: "App | None" = None
    """The application of the model's prefill pool. Only `read_models` fills it in."""

    @cached_property
    def entry(self) -> ModelEntry:
        return entry_of(self.config)

    @property
    def running(self) -> int:
        """The replicas that hold the model."""
        return sum(replica.state in _STATES_WITH_MODEL for replica in self.replicas)

    @property
    def has_given_up(self) -> bool:
        return self.status == "DEPLOY_FAILED"

    @property
    def error(self) -> str | None:
        if self.failure is not None:
            return str(self.failure["message"])
        return self.message if self.status in ("DEPLOY_FAILED", "UNHEALTHY") else None

    @property
    def state(self) -> State:
        if self.status == "DELETING":
            return "unloading"
        if self.has_given_up or (self.failure is not None and not self.running):
            return "failed"
        if self.running:
            return "updating" if self.status == "DEPLOYING" else "ready"
        return "loading" if self.wanted_replicas else "unloaded"


def read_apps() -> dict[str, App]:
    """tokenmill's applications, by their names in Serve."""
    ours = {
        name: app
        for name, app in _with_deployments(serve_applications()).items()
        if name == INGRESS_APP or name.startswith((MODEL_PREFIX, PREFILL_PREFIX))
    }
    keys = [
        (name, f"{kind}/{_user_config(app)['version']}")
        for name, app in ours.items()
        for kind in ("failure", "facts")
    ]
    values = iter(shared_state.call("get", keys) if keys else ())
    return {name: _app(name, app, next(values), next(values)) for name, app in ours.items()}


def read_models() -> dict[str, App]:
    """The decode pool's application of each model, by the model's name."""
    apps, models = read_apps(), {}
    for app in apps.values():
        if app.name.startswith(MODEL_PREFIX):
            name = app.config["name"]
            models[name] = replace(app, prefill=apps.get(app_of(name, "prefill")))
    return models


def _with_deployments(apps: dict[str, Any]) -> dict[str, Any]:
    """While Serve builds an application from a changed Serve config, as on Kubernetes, it lists
    no deployment, though the old replicas still serve. Those that were last seen stand in.
    """
    global _last_seen
    earlier, seen = _last_seen, {}
    for name, app in apps.items():
        if app["deployments"]:
            seen[name] = app
        elif name in earlier and app.get("deployed_app_config") and app["status"] != "DELETING":
            seen[name] = earlier[name]
    _last_seen = seen
    return seen


def _user_config(app: dict[str, Any]) -> Any:
    return app["deployments"][DEPLOYMENT]["deployment_config"]["user_config"]


def _app(name: str, app: dict[str, Any], failure: Any, facts: Any) -> App:
    deployment, user_config = app["deployments"][DEPLOYMENT], _user_config(app)
    replicas = [
        ReplicaStatus(
            id=one["replica_id"], state=_text(one["state"]).lower(), node=one.get("node_id")
        )
        for one in deployment["replicas"]
    ]
    return App(
        name=name,
        status=_text(app["status"]),
        message=_without_traceback(deployment["message"] or app["message"]),
        config=user_config["config"],
        version=user_config["version"],
        wanted_replicas=deployment["target_num_replicas"],
        replicas=replicas,
        failure=failure,
        facts=facts and ModelFacts.model_validate(facts),
    )


def _without_traceback(message: str) -> str:
    """The main line of a message such as pip's failure. Serve's own log keeps the traceback."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    if "Traceback" not in message:
        return " ".join(lines)
    return next((line for line in reversed(lines) if line.startswith("ERROR")), lines[-1])


def _text(value: Any) -> str:
    return str(getattr(value, "value", value))
