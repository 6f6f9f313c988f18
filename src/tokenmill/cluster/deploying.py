"""Brings the cluster to what the entries say, changing only what differs."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ray import serve
from ray.runtime_env import RuntimeEnv

from tokenmill.catalog.reading import refuse_repeated_names
from tokenmill.catalog.schema import ModelEntry, Pool
from tokenmill.cluster import shared_state
from tokenmill.cluster.deployments import SECONDS_TO_DRAIN, model_app
from tokenmill.cluster.naming import INGRESS_APP, app_of, version_of
from tokenmill.cluster.ray_internals import submit_applications
from tokenmill.cluster.resources import FreeResources, refuse_what_cannot_fit
from tokenmill.cluster.serve_state import App, read_apps, read_models
from tokenmill.contracts.errors import ClusterError, ConfigError, ModelLoadError

Progress = Callable[[str, str], None]
"""A callback that gets a model's name and its state, whenever that changes."""

POLL_SECONDS = 0.3
START_SECONDS = 180


@dataclass(frozen=True)
class Rollout:
    """Entries that have been submitted to Serve, and may not be ready yet."""

    entries: Sequence[ModelEntry]
    earlier: Mapping[str, App]
    """The applications before the submission, by their names in Serve."""

    def finish(self, progress: Progress = lambda name, state: None) -> None:
        """Wait until each is ready or has failed. One whose update fails is put back as it was."""
        waiting, failures = list(self.entries), []
        shown: dict[str, str] = {}
        start = time.monotonic()
        while waiting:
            apps = read_apps()
            for entry in list(waiting):
                fields = entry.model_dump(mode="json")
                pools = {
                    pool: as_submitted(apps.get(app_of(entry.name, pool)), fields)
                    for pool in entry.pools
                }
                for pool, app in pools.items():
                    title, state = _title(entry, pool), self._state_text(fields, app)
                    if shown.get(title) != state:
                        shown[title] = state
                        progress(title, state)
                unready = [p for p, app in pools.items() if app is None or app.status != "RUNNING"]
                is_late = time.monotonic() > start + entry.start_timeout_s
                failed = [pool for pool in unready if is_late or has_failed(pools[pool])]
                if failed:
                    problem = self._problem(entry, failed[0], pools[failed[0]])
                    failures.append(problem + self._roll_back(entry))
                if failed or not unready:
                    waiting.remove(entry)
            time.sleep(POLL_SECONDS if waiting else 0)
        if failures:
            raise ModelLoadError("\n".join(failures))

    def _state_text(self, fields: Mapping[str, Any], app: App | None) -> str:
        if app is None:
            return "submitted"
        if is_settled(self.earlier.get(app.name), fields):
            return "unchanged"
        is_unplaced = any(replica.node is None for replica in app.replicas)
        state = f"{app.state}, {app.running} of {app.wanted_replicas} replicas"
        return f"{state}, waiting for a worker" if is_unplaced else state

    def _problem(self, entry: ModelEntry, pool: Pool, app: App | None) -> str:
        if app is not None and app.error:
            return f"{_title(entry, pool)} cannot be loaded: {app.error}"
        state = self._state_text(entry.model_dump(mode="json"), app)
        problem = f"{_title(entry, pool)} was not ready in {entry.start_timeout_s:g} seconds."
        return f"{problem} It is {state}. {'' if app is None else app.message}"

    def _roll_back(self, entry: ModelEntry) -> str:
        """Restore the earlier entry in both pools, since they must have the same model."""
        earlier = self.earlier.get(app_of(entry.name))
        if earlier is None or earlier.state == "failed":
            return ""
        # The fields are compared, since an entry's private attributes do not reach the cluster.
        if earlier.entry.model_dump() == entry.model_dump():
            return ""
        _delete_unwanted_pool(earlier.entry)
        arguments = {"entry": earlier.config, "surges": False}
        run_apps(
            {
                app_of(entry.name, pool): model_app(arguments | {"pool": pool})
                for pool in earlier.entry.pools
            }
        )
        return " Its earlier settings stay."


def submit(entries: Sequence[ModelEntry]) -> Rollout:
    """Deploy the entries that differ from what runs. Nothing is changed if any is refused."""
    names = {entry.name for entry in entries}
    staying = [app for name, app in read_models().items() if name not in names]
    refuse_repeated_names([*entries, *(app.entry for app in staying)])
    refuse_what_cannot_fit(entries, (app.entry for app in staying if not app.has_given_up))
    for entry in entries:
        _check_environment(entry)
    earlier = read_apps()
    start_serve()
    for entry in entries:
        _delete_unwanted_pool(entry)
    changed, free = {}, FreeResources()
    for entry in entries:
        for pool in entry.pools:
            name = app_of(entry.name, pool)
            if not is_settled(earlier.get(name), entry.model_dump(mode="json")):
                changed[name] = _next_app(entry, pool, earlier.get(name), free)
    run_apps(changed)
    return Rollout(entries, earlier)


def _next_app(entry: ModelEntry, pool: Pool, earlier: App | None, free: FreeResources) -> Any:
    version = version_of(entry, pool)
    forget_failure(app_of(entry.name, pool), earlier, version)
    is_running = earlier is not None and earlier.running > 0
    keeps_replicas = earlier is not None and is_running and earlier.version == version
    fits = keeps_replicas or free.take(entry.pools[pool])
    arguments = {
        "entry": entry.model_dump(mode="json"),
        "pool": pool,
        "surges": fits,
        "waits": not (fits or is_running or free.can_grow),
    }
    return model_app(arguments)


def forget_failure(name: str, earlier: App | None, version: str) -> None:
    if earlier is not None and earlier.state == "failed" and not earlier.running:
        _delete([name])  # Serve does not try again what it has given up.
    shared_state.call("erase", name, f"failure/{version}")


def _delete_unwanted_pool(entry: ModelEntry) -> None:
    if entry.prefill is None:
        _delete([app_of(entry.name, "prefill")])


def _title(entry: ModelEntry, pool: Pool) -> str:
    return f"{entry.name} (prefill)" if pool == "prefill" else entry.name


def has_failed(app: App | None) -> bool:
    return app is not None and (app.has_given_up or app.failure is not None)


def stop(name: str) -> None:
    """Stop a model, through the ingress if there is one, which knows when its requests end."""
    if (app := read_apps().get(INGRESS_APP)) is not None and app.running:
        ingress_handle().remove.remote(name).result(timeout_s=3 * SECONDS_TO_DRAIN)
    else:
        delete_model(name)


def delete_model(name: str) -> None:
    _delete([app_of(name)])
    _delete([app_of(name, "prefill")])  # The decoders' last requests may have needed it.


def stop_all() -> None:
    """Delete tokenmill's applications and its shared actor. Other programs' applications stay."""
    _delete([INGRESS_APP])
    _delete(list(read_apps()))
    shared_state.stop()


def ingress_handle() -> Any:
    return serve.get_app_handle(INGRESS_APP)


def _delete(apps: list[str]) -> None:
    def delete(app: str) -> None:
        with contextlib.suppress(TimeoutError):  # Serve waits a minute, and draining takes longer.
            serve.delete(app)

    if not (apps := list(serve.status().applications.keys() & apps)):
        return
    with ThreadPoolExecutor(len(apps)) as threads:
        list(threads.map(delete, apps))
    deadline = time.monotonic() + 2 * SECONDS_TO_DRAIN
    while left := serve.status().applications.keys() & apps:
        if time.monotonic() > deadline:
            raise ClusterError(f"Ray Serve has not stopped {', '.join(left)}.")
        time.sleep(POLL_SECONDS)
    for app in apps:
        shared_state.call("erase", app)


def _check_environment(entry: ModelEntry) -> None:
    try:
        RuntimeEnv(**entry.runtime_env)
        if unknown := entry.runtime_env.keys() - RuntimeEnv.known_fields:
            raise ValueError(f"Ray knows no {min(unknown)}")
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The runtime_env of {entry.name} is not valid: {error}") from None


def is_settled(app: App | None, config: Mapping[str, Any]) -> bool:
    return app is not None and app.config == config and app.state not in ("failed", "unloading")


def as_submitted(app: App | None, config: Mapping[str, Any]) -> App | None:
    """The application, or None while Serve still shows the one from before the submission."""
    return app if app is not None and app.config == config else None


def start_serve() -> None:
    serve.start(proxy_location="Disabled")


def run_apps(apps: Mapping[str, Any]) -> None:
    if apps:
        submit_applications(apps)
    deadline = time.monotonic() + START_SECONDS
    while apps.keys() - read_apps().keys() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)  # A new one shows only after the controller's next round.
