"""What Ray Serve says is deployed. It is the only record, so the ingress may always restart."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ray.serve.context import _get_global_client

from tokenmill.api.facts import ModelFacts
from tokenmill.catalog.reading import entry_of
from tokenmill.catalog.schema import ModelEntry
from tokenmill.cluster import board
from tokenmill.cluster.naming import DEPLOYMENT, INGRESS_APP, MODEL_PREFIX
from tokenmill.server.models.status import ReplicaStatus, State


@dataclass(frozen=True)
class App:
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

    @cached_property
    def entry(self) -> ModelEntry:
        return entry_of(self.config)

    @property
    def running(self) -> int:
        return sum(replica.state == "running" for replica in self.replicas)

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
    """Ours, by their names in Serve. Its public status lacks their settings and nodes."""
    client = _get_global_client(raise_if_no_controller_running=False)
    details = {} if client is None else client.get_serve_details()["applications"]
    return {
        name: _app(name, app, app["deployments"][DEPLOYMENT])
        for name, app in details.items()
        if (name == INGRESS_APP or name.startswith(MODEL_PREFIX)) and app["deployments"]
    }


def read_models() -> dict[str, App]:
    """By the models' own names."""
    return {app.config["name"]: app for app in read_apps().values() if app.name != INGRESS_APP}


def _app(name: str, app: dict[str, Any], deployment: dict[str, Any]) -> App:
    posted = deployment["deployment_config"]["user_config"]
    replicas = [
        ReplicaStatus(
            id=one["replica_id"], state=_text(one["state"]).lower(), node=one.get("node_id")
        )
        for one in deployment["replicas"]
    ]
    facts = board.read(name, f"facts/{posted['version']}")
    return App(
        name=name,
        status=_text(app["status"]),
        message=_without_traceback(deployment["message"] or app["message"]),
        config=posted["config"],
        version=posted["version"],
        wanted_replicas=deployment["target_num_replicas"],
        replicas=replicas,
        failure=board.read(name, f"failure/{posted['version']}"),
        facts=facts and ModelFacts.model_validate(facts),
    )


def _without_traceback(message: str) -> str:
    """As when pip fails. Serve's own log keeps the whole."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    if "Traceback" not in message:
        return " ".join(lines)
    return next((line for line in reversed(lines) if line.startswith("ERROR")), lines[-1])


def _text(value: Any) -> str:
    return str(getattr(value, "value", value))
