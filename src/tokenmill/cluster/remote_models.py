"""The cluster's models, as the ingress's routes see them."""

import asyncio
import contextlib
import io
import logging
import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException

from tokenmill.api.facts import ModelFacts
from tokenmill.api.metrics import LabelledMetrics
from tokenmill.catalog.schema import ModelEntry
from tokenmill.cluster import deploying, overview
from tokenmill.cluster.deployments import SECONDS_TO_DRAIN
from tokenmill.cluster.logs import read_model_logs
from tokenmill.cluster.peers import Peers
from tokenmill.cluster.prefixes import prefix_keys
from tokenmill.cluster.serve_state import App, read_models
from tokenmill.contracts.errors import BadRequestError, EngineClosedError, ModelLoadError
from tokenmill.frontend.events import Error
from tokenmill.frontend.request import TranscriptionRequest
from tokenmill.server.errors import (
    RETRY_SOON,
    ApiError,
    load_failed,
    load_failure_notice,
    shutting_down,
)
from tokenmill.server.registry.base import ModelRegistry
from tokenmill.server.registry.jobs import Job
from tokenmill.server.registry.status import Status
from tokenmill.server.registry.threads import in_own_thread

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_SECONDS_TO_ROLL_BACK = 10
# A request that kills its replica must not go on to kill them all, again and again.
_MOST_ATTEMPTS = 3
_LOSSES = (RayError, RayServeException, EngineClosedError)


class RemoteModels(ModelRegistry):
    has_idle_times = False

    def __init__(self, peers: Peers) -> None:
        super().__init__([])
        self._peers = peers
        self._apps: dict[str, App] = {}
        self._handles: dict[str, Any] = {}
        self._open = peers.own.open_requests
        self._served_versions: dict[str, str] = {}
        self._is_closed = False
        self._refresh_lock = asyncio.Lock()
        self._edit_lock = asyncio.Lock()

    @property
    def batch_size(self) -> int:
        apps = self._apps.values()
        return max(1, sum(app.entry.most_ongoing * max(1, app.running) for app in apps))

    async def run(self, name: str, job: Job) -> AsyncGenerator[Any]:
        """If its replica is lost, the job starts again, unless some of its output has gone out."""
        if isinstance(work := job.work, TranscriptionRequest):  # Its file is on this node's disk.
            work.file.seek(0)
            content = io.BytesIO(await asyncio.to_thread(work.file.read))
            job = replace(job, work=replace(work, file=content))
        app = self._apps[self.find(name).entry.name]
        wait, given, losses = _Wait(app, self._served_versions.get(name)), 0, 0
        self._open[name] += 1
        try:
            while True:
                try:
                    async with contextlib.aclosing(self._attempt(name, job, wait)) as results:
                        if given:
                            await anext(results)  # `Start`, once more.
                        async for result in results:
                            given += 1
                            yield result
                    return
                except DeploymentUnavailableError:  # Its earlier settings may be about to return.
                    await asyncio.sleep(_POLL_SECONDS / 2)
                except _LOSSES as error:
                    losses += 1
                    _refuse_retry(name, error, given > 1 or losses == _MOST_ATTEMPTS)
        finally:
            self._open[name] -= 1

    async def describe(self, name: str) -> ModelFacts:
        if name not in self.facts:
            async with contextlib.aclosing(self.run(name, Job("load"))) as results:
                await anext(results)
            await self.refresh()
        return self.facts[self.find(name).entry.name]

    async def status(self) -> Status:
        apps = self._apps
        status = await asyncio.to_thread(overview.status_of, apps)
        await self._peers.exchange()
        for model in status.models:
            model.open_requests = self._peers.open_requests(model.name)
            # Serve queues a request in the ingress while every replica is at its limit.
            places = model.replicas * apps[model.name].entry.most_ongoing
            model.waiting_requests = max(0, model.open_requests - places)
            for pool in (model, model.prefill):
                if pool is not None and pool.error:  # The cause may name the server's paths.
                    pool.error = load_failure_notice(model.name)
        return status

    async def metrics(self) -> LabelledMetrics:
        return await asyncio.to_thread(overview.metrics_of, self._apps)

    async def logs(self, name: str, lines: int) -> str:
        return await in_own_thread(lambda: read_model_logs(name, lines))

    async def submit(self, entry: ModelEntry) -> None:
        async with self._edit_lock:
            await in_own_thread(lambda: deploying.submit([entry]))
        await self.refresh_everywhere()

    async def put(self, entry: ModelEntry) -> None:
        async with self._edit_lock:
            rollout = await in_own_thread(lambda: deploying.submit([entry]))
        try:
            await in_own_thread(rollout.finish)
        except ModelLoadError as error:
            raise ApiError(503, str(error), code="model_load_failed") from None
        finally:
            await self.refresh_everywhere()

    async def remove(self, name: str) -> None:
        """Serve would strand the requests that no replica has yet, so those finish first."""
        self._peers.own.withdrawn.add(name)
        try:
            await self.refresh()
            await self._peers.wait_for_all(
                lambda one: name not in one.served_models and not one.open_requests[name],
                SECONDS_TO_DRAIN,
            )
            await in_own_thread(lambda: deploying.delete_model(name))
        finally:
            self._peers.own.withdrawn.discard(name)
        await self.refresh_everywhere()

    async def unload(self, name: str) -> None:
        raise BadRequestError("In a cluster, replicas follow the load. Set min_replicas to 0.")

    async def start(self) -> None:
        await self.refresh()
        self._watching = asyncio.create_task(self._watch())

    def check(self) -> None:
        """Serve looks after the replicas."""

    async def close(self) -> None:
        self._is_closed = True

    async def refresh_everywhere(self) -> None:
        now = time.monotonic()
        await self.refresh()
        await self._peers.wait_for_refresh(now)

    async def refresh(self) -> None:
        async with self._refresh_lock:
            start = time.monotonic()
            apps = await asyncio.to_thread(read_models)
            for name in apps.keys() - self._handles.keys():
                try:
                    handle = await asyncio.to_thread(serve.get_app_handle, apps[name].name)
                except RayServeException:  # It has just been deleted.
                    del apps[name]
                else:
                    self._handles[name] = handle.options(stream=True, method_name="run")
            leaving = self._peers.withdrawn()
            leaving |= {name for name, app in apps.items() if app.state == "unloading"}
            for name in self.entries.keys() - (apps.keys() - leaving):
                self._unlist(name)
            for name in (name for name in apps if name not in leaving):
                self._follow(name, apps[name])
            self._apps = apps
            for name in self._handles.keys() - apps.keys():
                # Serve keeps the handle, and gives it out again if the name returns.
                del self._handles[name]
                self._served_versions.pop(name, None)
            self._peers.own.served_models, self._peers.own.refreshed_at = set(self.entries), start

    def _follow(self, name: str, app: App) -> None:
        if name not in self.entries or app.config != self._apps[name].config:
            self._list(app.entry)
        if app.facts is not None:
            self.facts[name], self._served_versions[name] = app.facts, app.version

    async def _watch(self) -> None:
        while not self._is_closed:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self.refresh()
            except Exception:  # Requests go on with what is known, while the controller restarts.
                logger.exception("The state of the cluster cannot be read.")

    async def _attempt(self, name: str, job: Job, wait: "_Wait") -> AsyncGenerator[Any]:
        wait.is_over = False
        wait.check(self._apps.get(name))
        keys = prefix_keys(name, job.work) if self._apps[name].entry.routing == "prefix" else None
        batches = self._handles[name].remote(job, keys)
        arrival: asyncio.Future[list[Any] | None] | None = None
        try:
            while True:
                arrival = asyncio.ensure_future(anext(batches, None))
                while not (await asyncio.wait([arrival], timeout=_POLL_SECONDS))[0]:
                    if self._is_closed:
                        raise shutting_down()
                    wait.check(self._apps.get(name))
                if (batch := arrival.result()) is None:
                    return
                wait.is_over = True
                for result in batch:
                    if isinstance(result, Error):
                        raise result.error
                    yield result
        finally:
            if arrival is not None:
                arrival.cancel()
            batches.cancel()


def _refuse_retry(name: str, loss: Exception, is_too_late: bool) -> None:
    if isinstance(loss, RayTaskError):  # The replica raised an error, and is still alive.
        raise loss
    logger.warning("A replica of %s was lost (%s).", name, type(loss).__name__)
    if is_too_late:
        message = "The replica that had this request was lost."
        raise ApiError(503, message, code="replica_lost", headers=RETRY_SOON) from None


class _Wait:
    """A request's wait for a replica. Serve itself would hold it for ever."""

    def __init__(self, app: App, served_version: str | None) -> None:
        self.is_over = False
        self._name = app.entry.name
        self._served_version = served_version
        self._earlier_failure = app.failure
        self._last_served = self._last_without_failure = time.monotonic()

    def check(self, app: App | None) -> None:
        now = time.monotonic()
        if self.is_over or (app is not None and app.running):
            self._last_served = self._last_without_failure = now
        elif app is None:
            raise ApiError(404, f"{self._name} was stopped.", code="model_not_found")
        elif app.has_given_up or app.failure not in (None, self._earlier_failure):
            may_roll_back = self._served_version not in (None, app.version)
            if not may_roll_back or now > self._last_without_failure + _SECONDS_TO_ROLL_BACK:
                raise load_failed(self._name, ModelLoadError(app.error))
        elif now > self._last_served + app.entry.start_timeout_s:
            message = f"No replica of {self._name} has started in time."
            logger.warning("%s %s", message, app.message)
            raise ApiError(503, message, code="no_replica", headers=RETRY_SOON)
        else:
            self._last_without_failure = now
