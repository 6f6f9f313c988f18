"""Models in this process, which load on first use and leave when idle or in the way."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncGenerator, Iterable
from functools import partial
from typing import Any

from tokenmill.api.async_engine import AsyncEngine
from tokenmill.api.base_engine import start_engine
from tokenmill.api.facts import ModelFacts, facts_of
from tokenmill.api.metrics import EngineMetrics
from tokenmill.api.preparation import PreparedModel, prepare_model
from tokenmill.catalog.schema import IdleTime, ModelEntry
from tokenmill.contracts.errors import EngineDeadError, EngineStalledError, TokenmillError
from tokenmill.loaders.sources.locate import locate
from tokenmill.server.errors import ApiError, load_failed, shutting_down
from tokenmill.server.models.budget import Budget, resident_bytes, settle_memory
from tokenmill.server.models.directory import Directory
from tokenmill.server.models.instance import Instance
from tokenmill.server.models.jobs import Job, perform, warm_up
from tokenmill.server.models.status import Memory, ModelStatus, State, Status, counters_of
from tokenmill.server.models.threads import in_own_thread

logger = logging.getLogger(__name__)

# Until then a model that has failed to load gives the same error without another try.
_SECONDS_BEFORE_RETRY = 5.0


class LocalModels(Directory):
    def __init__(
        self,
        entries: Iterable[ModelEntry],
        budget: Budget | None,
        idle_seconds: IdleTime = "never",
        enable_tracing: bool = False,
        needs_all: bool = False,
    ) -> None:
        """With `needs_all`, a model that fails to preload or dies ends the server."""
        super().__init__(entries)
        self._budget = budget
        self._idle_seconds = idle_seconds
        self._enable_tracing = enable_tracing
        self._needs_all = needs_all
        self._current: dict[str, Instance] = {}
        self._lives: dict[Instance, asyncio.Task[None]] = {}
        self._failures: dict[str, tuple[float, Exception]] = {}
        self._has_started = self._is_closed = False
        self._loading_turn = asyncio.Lock()
        self._editing_turn = asyncio.Lock()

    @property
    def batch_size(self) -> int:
        return max(1, sum(one.facts.batch_size for one in self._lives if one.facts))

    def is_ready(self, name: str) -> bool:
        return self._state_of(name) == "ready"

    async def run(self, name: str, job: Job) -> AsyncGenerator[Any]:
        instance = self._instance_of(name)
        with instance.held(job.idle_seconds):
            engine = await instance.ready_engine()
            async with contextlib.aclosing(perform(engine, job)) as results:
                async for result in results:
                    yield result

    async def describe(self, name: str) -> ModelFacts:
        entry = self.find(name).entry
        if name in self.facts:
            return self.facts[name]
        try:
            async with self._prepared(entry) as prepared:
                facts = facts_of(prepared)
        except (TokenmillError, OSError) as error:
            failure = load_failed(name, error)
            self._failures[name] = (time.monotonic(), failure)
            raise failure from error
        if self.entries.get(name) is entry:
            self.facts[name] = facts
            self._failures.pop(name, None)
        return facts

    async def status(self) -> Status:
        metrics = await self.metrics()
        models = []
        for name, entry in self.entries.items():
            current = self._current.get(name)
            status = ModelStatus(
                name=name,
                adapters=list(entry.lora),
                state=self._state_of(name),
                error=str(self._failures[name][1]) if name in self._failures else None,
                open_requests=sum(instance.users for instance in self._instances_of(name)),
                unloads_at=None if current is None else current.unloads_at,
                facts=self.facts.get(name),
                counters=counters_of(metrics[name]) if name in metrics else {},
            )
            models.append(status)
        budget = None if self._budget is None else self._budget.total
        return Status(models=models, memory=Memory(used=resident_bytes(), budget=budget))

    async def metrics(self) -> dict[str, EngineMetrics]:
        by_name = {}
        for instance in list(self._lives):
            if instance.engine is not None:
                with contextlib.suppress(TokenmillError):  # It has died, or is leaving.
                    by_name[instance.entry.name] = await instance.engine.metrics()
        return by_name

    async def put(self, entry: ModelEntry) -> None:
        async with self._editing_turn:
            self._refuse_taken_names(entry)
            instance = self._begin(entry)
            with instance.held():
                try:
                    await instance.ready_engine()
                except BaseException:
                    instance.retire()
                    raise
                self._retire_all(entry.name, but=instance)
                self._list(entry)
                self._learn(instance)
                self._current[entry.name] = instance
                self._failures.pop(entry.name, None)

    async def remove(self, name: str) -> None:
        async with self._editing_turn:
            self._unlist(self.find(name).entry.name)
            self._current.pop(name, None)
            self._failures.pop(name, None)
            leaving = self._retire_all(name)
        await _wait_until_gone(leaving)

    async def unload(self, name: str) -> None:
        await _wait_until_gone(self._retire_all(name))

    async def start(self) -> None:
        wanted = [name for name, entry in self.entries.items() if entry.preload]
        for instance in [self._instance_of(name) for name in wanted]:
            with instance.held():
                await instance.settled.wait()
            if instance.error is not None and self._needs_all:
                raise instance.error.__cause__ or instance.error
        self._has_started = True

    def check(self) -> None:
        for instance in self._lives:
            if instance.engine is None or instance.released.is_set():
                continue
            try:
                instance.engine.check()
            except EngineDeadError as error:
                if self._needs_all or isinstance(error, EngineStalledError):
                    raise
                instance.retire()  # The next request loads it again.

    async def close(self) -> None:
        self._is_closed = True
        for instance, life in list(self._lives.items()):
            engine = instance.engine
            instance.fail(shutting_down())
            life.cancel()
            if engine is not None:
                await asyncio.to_thread(engine.terminate)

    def _instances_of(self, name: str) -> list[Instance]:
        return [instance for instance in self._lives if instance.entry.name == name]

    def _retire_all(self, name: str, but: Instance | None = None) -> list[Instance]:
        leaving = [instance for instance in self._instances_of(name) if instance is not but]
        for instance in leaving:
            instance.retire()
        return leaving

    def _state_of(self, name: str) -> State:
        current = self._current.get(name)
        if current is not None and not current.is_retired:
            return "ready" if current.settled.is_set() else "loading"
        if name in self._failures:
            return "failed"
        return "unloading" if any(one.size for one in self._instances_of(name)) else "unloaded"

    def _instance_of(self, name: str) -> Instance:
        entry = self.find(name).entry
        current = self._current.get(name)
        if current is not None and not current.is_retired:
            return current
        failed_at, error = self._failures.get(name, (-math.inf, None))
        if error is not None and time.monotonic() < failed_at + _SECONDS_BEFORE_RETRY:
            raise error.with_traceback(None)
        self._failures.pop(name, None)
        self._current[name] = self._begin(entry)
        return self._current[name]

    def _begin(self, entry: ModelEntry) -> Instance:
        if self._is_closed:
            raise shutting_down()
        idle = self._idle_seconds if entry.idle_seconds is None else entry.idle_seconds
        instance = Instance(entry, math.inf if idle == "never" else idle, self._notice_change)
        self._lives[instance] = asyncio.create_task(self._live(instance))
        return instance

    def _notice_change(self) -> None:
        if self._budget is not None:
            self._budget.notice_change()

    async def _live(self, instance: Instance) -> None:
        try:
            await self._load(instance)
            instance.settled.set()
            instance.rest()
            await instance.released.wait()
        except Exception as error:
            self._note_failure(instance, error)
        if instance.engine is not None:
            await asyncio.to_thread(instance.engine.terminate)
            logger.info("%s is unloaded.", instance.entry.name)
        instance.engine = None
        settle_memory()
        del self._lives[instance]
        instance.gone.set()
        self._notice_change()

    async def _load(self, instance: Instance) -> None:
        entry = instance.entry
        async with self._prepared(entry) as prepared:
            if self._budget is not None:
                await self._budget.make_room(prepared.total_bytes, self._lives)
            instance.facts = facts_of(prepared)
            instance.engine = await in_own_thread(partial(start_engine, AsyncEngine, prepared))
        del prepared
        await warm_up(instance.engine)
        self._learn(instance)
        settle_memory()

    def _learn(self, instance: Instance) -> None:
        name = instance.entry.name
        if self.entries.get(name) is instance.entry and instance.facts is not None:
            self.facts[name] = instance.facts

    @contextlib.asynccontextmanager
    async def _prepared(self, entry: ModelEntry) -> AsyncGenerator[PreparedModel]:
        """Downloads go on side by side. The rest takes turns, which bounds the memory it needs."""
        options = entry.load_options(self._enable_tracing)
        path = await in_own_thread(partial(locate, entry.model))
        async with self._loading_turn:
            models = len(self.entries.keys() | {entry.name})
            allowance = None if self._budget is None else self._budget.allowance(models)
            yield await in_own_thread(partial(prepare_model, options, allowance, path))

    def _note_failure(self, instance: Instance, error: Exception) -> None:
        name = instance.entry.name
        failure = error if isinstance(error, ApiError) else load_failed(name, error)
        if not self._needs_all or self._has_started:
            logger.error("%s", failure)
        if self._current.get(name) is instance and failure is not error:
            self._failures[name] = (time.monotonic(), failure)
        instance.fail(failure)


async def _wait_until_gone(instances: Iterable[Instance]) -> None:
    for instance in instances:
        await instance.gone.wait()
