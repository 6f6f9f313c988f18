"""Brings the cluster to what the entries say, changing only what differs."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ray import serve
from ray.runtime_env import RuntimeEnv

from tokenmill.catalog.reading import refuse_repeated_names
from tokenmill.catalog.schema import ModelEntry
from tokenmill.cluster import board
from tokenmill.cluster.apps import SECONDS_TO_DRAIN, ingress_app, ingress_version, model_app
from tokenmill.cluster.naming import DEPLOYMENT, INGRESS_APP, app_of, version_of
from tokenmill.cluster.resources import Room, refuse_what_cannot_fit
from tokenmill.cluster.serve_state import App, read_apps, read_models
from tokenmill.contracts.errors import ClusterError, ConfigError, ModelLoadError
from tokenmill.server.settings import ServerSettings

Progress = Callable[[str, str], None]
"""Is told a model's name and what it is doing, whenever that changes."""

_SECONDS_A_LOOK = 0.3
_SECONDS_FOR_INGRESS = 180


@dataclass(frozen=True)
class Rollout:
    entries: Sequence[ModelEntry]
    earlier: Mapping[str, App]

    def finish(self, progress: Progress = lambda name, news: None) -> None:
        """Wait until each is ready or has failed. One whose update fails is put back as it was."""
        waiting, failures = list(self.entries), []
        shown: dict[str, str] = {}
        start = time.monotonic()
        while waiting:
            apps = read_models()
            for entry in list(waiting):
                app = _as_submitted(apps.get(entry.name), entry.model_dump(mode="json"))
                news = self._news(entry, app)
                if shown.get(entry.name) != news:
                    shown[entry.name] = news
                    progress(entry.name, news)
                is_late = time.monotonic() > start + entry.start_timeout_s
                if app is not None and app.status == "RUNNING":
                    waiting.remove(entry)
                elif is_late or (app is not None and (app.has_given_up or app.failure)):
                    waiting.remove(entry)
                    failures.append(self._give_up(entry, app))
            time.sleep(_SECONDS_A_LOOK if waiting else 0)
        if failures:
            raise ModelLoadError("\n".join(failures))

    def _news(self, entry: ModelEntry, app: App | None) -> str:
        if app is None:
            return "submitted"
        if _is_settled(self.earlier.get(entry.name), entry.model_dump(mode="json")):
            return "unchanged"
        is_unplaced = any(replica.node is None for replica in app.replicas)
        news = f"{app.state}, {app.running} of {app.wanted_replicas} replicas"
        return f"{news}, waiting for a worker" if is_unplaced else news

    def _give_up(self, entry: ModelEntry, app: App | None) -> str:
        if app is not None and app.error:
            problem = f"{entry.name} cannot be loaded: {app.error}"
        else:
            problem = f"{entry.name} was not ready in {entry.start_timeout_s:g} seconds."
            problem += f" It is {self._news(entry, app)}. {'' if app is None else app.message}"
        earlier = self.earlier.get(entry.name)
        if earlier is None or earlier.state == "failed" or earlier.entry == entry:
            return problem
        _run({earlier.name: model_app({"entry": earlier.config, "surges": False})})
        return f"{problem} Its earlier settings stay."


def submit(entries: Sequence[ModelEntry]) -> Rollout:
    """Nothing is changed if any entry is refused."""
    earlier = read_models()
    names = {entry.name for entry in entries}
    staying = [app for name, app in earlier.items() if name not in names]
    refuse_repeated_names([*entries, *(app.entry for app in staying)])
    refuse_what_cannot_fit(entries, (app.entry for app in staying if not app.has_given_up))
    for entry in entries:
        _check_environment(entry)
    _start_serve()
    changed, room = {}, Room()
    for entry in entries:
        fields, app = entry.model_dump(mode="json"), earlier.get(entry.name)
        if _is_settled(app, fields):
            continue
        if app is not None and app.state == "failed" and not app.running:
            delete_model(entry.name)  # Serve does not try again what it has given up.
        board.erase(app_of(entry.name), f"failure/{version_of(entry)}")
        fits, is_running = room.take(entry), app is not None and app.running > 0
        arguments = {
            "entry": fields,
            "surges": fits,
            "waits": not (fits or is_running or room.can_grow),
        }
        changed[app_of(entry.name)] = model_app(arguments)
    _run(changed)
    return Rollout(entries, earlier)


class IngressRollout:
    def __init__(self, given: Mapping[str, Any]) -> None:
        """Settings that are not given stay as they are, so that a later call drops no key."""
        self._earlier = app = read_apps().get(INGRESS_APP)
        self._settings = {**({} if app is None else app.config), **given}
        self._port = ServerSettings(**self._settings).port

    def submit(self) -> None:
        _start_serve()
        app, settings = self._earlier, self._settings
        if app is not None and app.state == "failed" and not app.running:
            _delete([INGRESS_APP])
        if not _is_settled(app, settings):
            board.erase(INGRESS_APP, f"failure/{ingress_version(settings)}")
            has_moved = app is not None and ServerSettings(**app.config).port != self._port
            _run({INGRESS_APP: ingress_app(settings, surges=has_moved)})

    def finish(self) -> str:
        """Wait until it knows the models, and return its URL."""
        deadline = time.monotonic() + _SECONDS_FOR_INGRESS
        while time.monotonic() < deadline:
            app = _as_submitted(read_apps().get(INGRESS_APP), self._settings)
            if app is not None and (app.has_given_up or app.failure):
                raise ClusterError(f"The ingress cannot start: {app.error}{self._roll_back()}")
            if app is not None and app.status == "RUNNING":
                _ingress().refresh.remote().result(timeout_s=_SECONDS_FOR_INGRESS)
                return str(board.read(INGRESS_APP, "url"))
            time.sleep(_SECONDS_A_LOOK)
        raise ClusterError(f"The ingress was not ready in {_SECONDS_FOR_INGRESS} seconds.")

    def _roll_back(self) -> str:
        if self._earlier is None or not self._earlier.running:
            return ""
        _run({INGRESS_APP: ingress_app(self._earlier.config)})
        return " Its earlier settings stay."


def stop(name: str) -> None:
    """Through the ingress if there is one, since that knows when the requests have finished."""
    if (app := read_apps().get(INGRESS_APP)) is not None and app.running:
        _ingress().remove.remote(name).result(timeout_s=3 * SECONDS_TO_DRAIN)
    else:
        delete_model(name)


def delete_model(name: str) -> None:
    _delete([app_of(name)])


def stop_all() -> None:
    """Other programs' applications stay."""
    _delete([INGRESS_APP])
    _delete([app.name for app in read_models().values()])


def _ingress() -> Any:
    return serve.get_deployment_handle(DEPLOYMENT, INGRESS_APP)


def _delete(apps: list[str]) -> None:
    if not read_apps():
        return
    for app in apps:
        serve.delete(app, _blocking=False)
    deadline = time.monotonic() + 2 * SECONDS_TO_DRAIN
    while left := serve.status().applications.keys() & apps:
        if time.monotonic() > deadline:
            raise ClusterError(f"Ray Serve has not stopped {', '.join(left)}.")
        time.sleep(_SECONDS_A_LOOK)
    for app in apps:
        board.erase(app)


def _check_environment(entry: ModelEntry) -> None:
    try:
        RuntimeEnv(**entry.runtime_env)
        if unknown := entry.runtime_env.keys() - RuntimeEnv.known_fields:
            raise ValueError(f"Ray knows no {min(unknown)}")
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The runtime_env of {entry.name} is not valid: {error}") from None


def _is_settled(app: App | None, config: Mapping[str, Any]) -> bool:
    return app is not None and app.config == config and app.state not in ("failed", "unloading")


def _as_submitted(app: App | None, config: Mapping[str, Any]) -> App | None:
    """For a moment, Serve still shows what was there before."""
    return app if app is not None and app.config == config else None


def _start_serve() -> None:
    serve.start(proxy_location="Disabled")


def _run(apps: Mapping[str, Any]) -> None:
    targets = [serve.RunTarget(app, name, route_prefix=None) for name, app in apps.items()]
    if targets:
        serve.run_many(
            targets, wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
        )
    deadline = time.monotonic() + _SECONDS_FOR_INGRESS
    while apps.keys() - read_apps().keys() and time.monotonic() < deadline:
        time.sleep(_SECONDS_A_LOOK)  # A new one shows only after the controller's next round.
