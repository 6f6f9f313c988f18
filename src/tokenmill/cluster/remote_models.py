"""The cluster's models, as the ingress's routes see them."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator
from typing import Any

from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException

from tokenmill.api.facts import ModelFacts
from tokenmill.catalog.schema import ModelEntry
from tokenmill.cluster import deploying, overview
from tokenmill.cluster.apps import SECONDS_TO_DRAIN
from tokenmill.cluster.logs import read_logs
from tokenmill.cluster.naming import DEPLOYMENT, app_of
from tokenmill.cluster.prefixes import prefix_keys
from tokenmill.cluster.serve_state import App, read_models
from tokenmill.contracts.errors import (
    BadRequestError,
    EngineClosedError,
    EngineDeadError,
    ModelLoadError,
)
from tokenmill.server.errors import RETRY_SOON, ApiError, load_failed, shutting_down
from tokenmill.server.models.directory import Directory, LabelledMetrics
from tokenmill.server.models.jobs import Job, check_job
from tokenmill.server.models.status import Status
from tokenmill.server.models.threads import in_own_thread

logger = logging.getLogger(__name__)

_SECONDS_A_LOOK = 1.0
# A request that kills its replica must not go on to kill them all, again and again.
_MOST_ATTEMPTS = 3
_LOSSES = (RayError, RayServeException, EngineDeadError, EngineClosedError)


class RemoteModels(Directory):
    has_idle_times = False

    def __init__(self) -> None:
        super().__init__([])
        self._apps: dict[str, App] = {}
        self._handles: dict[str, Any] = {}
        self._open: Counter[str] = Counter()
        self._is_closed = False
        self._looking = asyncio.Lock()
        self._editing = asyncio.Lock()

    @property
    def batch_size(self) -> int:
        apps = self._apps.values()
        return max(1, sum(app.entry.most_ongoing * max(1, app.running) for app in apps))

    async def run(self, name: str, job: Job) -> AsyncGenerator[Any]:
        """If its replica is lost, the job starts again, unless some of its output has gone out."""
        if name in self._apps and not self._apps[name].running:
            await asyncio.to_thread(check_job, job)
        self._open[name] += 1
        given = 0
        try:
            for attempt in range(1, _MOST_ATTEMPTS + 1):
                try:
                    async with contextlib.aclosing(self._attempt(name, job)) as results:
                        if given:
                            await anext(results)  # The prompt's count, once more.
                        async for result in results:
                            given += 1
                            yield result
                    return
                except _LOSSES as error:
                    if isinstance(error, RayTaskError):  # A fault of ours, and no loss.
                        raise
                    logger.warning("A replica of %s was lost (%s).", name, type(error).__name__)
                    if given > 1 or attempt == _MOST_ATTEMPTS:
                        message = "The replica that had this request was lost."
                        raise ApiError(
                            503, message, code="replica_lost", headers=RETRY_SOON
                        ) from None
        finally:
            self._open[name] -= 1

    async def describe(self, name: str) -> ModelFacts:
        if name not in self.facts:
            async with contextlib.aclosing(self.run(name, Job("load"))) as results:
                await anext(results)
            await self.refresh()
        return self.facts[self.find(name).entry.name]

    async def status(self) -> Status:
        status = await asyncio.to_thread(overview.status_of, self._apps)
        for model in status.models:
            model.open_requests = self._open[model.name]
        return status

    async def metrics(self) -> LabelledMetrics:
        return [
            ({"model": name, "replica": replica}, overview.metrics_of(report))
            for name, app in self._apps.items()
            for replica, report in (await asyncio.to_thread(overview.reports_of, app)).items()
        ]

    async def logs(self, name: str, lines: int) -> str:
        return await in_own_thread(lambda: read_logs(app_of(name), lines))

    async def submit(self, entry: ModelEntry) -> None:
        async with self._editing:
            await in_own_thread(lambda: deploying.submit([entry]))
        await self.refresh()

    async def put(self, entry: ModelEntry) -> None:
        async with self._editing:
            rollout = await in_own_thread(lambda: deploying.submit([entry]))
        try:
            await in_own_thread(rollout.finish)
        except ModelLoadError as error:
            raise ApiError(503, str(error), code="model_load_failed") from None
        finally:
            await self.refresh()

    async def remove(self, name: str) -> None:
        await in_own_thread(lambda: deploying.stop([name]))
        await self.refresh()

    async def unload(self, name: str) -> None:
        raise BadRequestError("In a cluster, replicas follow the load. Set min_replicas to 0.")

    async def start(self) -> None:
        await self.refresh()
        self._watching = asyncio.create_task(self._watch())

    def check(self) -> None:
        """Serve looks after the replicas."""

    async def close(self) -> None:
        self._is_closed = True

    async def refresh(self) -> None:
        async with self._looking:
            found = await asyncio.to_thread(read_models)
        apps = {name: app for name, app in found.items() if app.state != "unloading"}
        for name in self.entries.keys() - apps.keys():
            self._unlist(name)
            await self._handles.pop(name).shutdown_async()
        for name, app in apps.items():
            if name not in self._apps or app.config != self._apps[name].config:
                self._list(app.entry)
            if name not in self._handles:
                handle = serve.get_deployment_handle(DEPLOYMENT, app.name, _check_exists=False)
                self._handles[name] = handle.options(stream=True, method_name="run")
            if app.facts is not None:
                self.facts[name] = app.facts
        self._apps = apps

    async def _watch(self) -> None:
        while not self._is_closed:
            await asyncio.sleep(_SECONDS_A_LOOK)
            try:
                await self.refresh()
            except Exception:  # Requests go on with what is known, while the controller restarts.
                logger.exception("The state of the cluster cannot be read.")

    async def _attempt(self, name: str, job: Job) -> AsyncGenerator[Any]:
        routing = self.find(name).entry.routing
        wait = _Wait(name, self._apps[name])
        wait.check(self._apps[name])
        parcels = self._handles[name].remote(job, prefix_keys(job) if routing == "prefix" else None)
        arrival: asyncio.Future[list[Any] | None] | None = None
        try:
            while True:
                arrival = asyncio.ensure_future(anext(parcels, None))
                while not (await asyncio.wait([arrival], timeout=_SECONDS_A_LOOK))[0]:
                    if self._is_closed:
                        raise shutting_down()
                    wait.check(self._apps.get(name))
                if (parcel := arrival.result()) is None:
                    return
                wait.is_over = True
                for result in parcel:
                    if isinstance(result, Exception):
                        raise result
                    yield result
        finally:
            if arrival is not None:
                arrival.cancel()
            parcels.cancel()


class _Wait:
    """A request's wait for a replica. Serve itself would hold it for ever."""

    def __init__(self, name: str, app: App) -> None:
        self.is_over = False
        self._name = name
        self._earlier_failure = app.failure
        self._last_served = time.monotonic()

    def check(self, app: App | None) -> None:
        if self.is_over or (app is not None and app.running):
            self._last_served = time.monotonic()
        elif app is None:
            if time.monotonic() > self._last_served + SECONDS_TO_DRAIN:
                raise ApiError(404, f"{self._name} was stopped.", code="model_not_found")
        elif app.has_given_up or app.failure not in (None, self._earlier_failure):
            raise load_failed(self._name, ModelLoadError(app.error))
        elif time.monotonic() > self._last_served + app.entry.start_timeout_s:
            message = f"No replica of {self._name} has started in time. {app.message}"
            raise ApiError(503, message, code="no_replica", headers=RETRY_SOON)
