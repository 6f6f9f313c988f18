"""Models in this process, which load on first use and leave when idle or in the way."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tokenmill.api.async_engine import AsyncEngine
from tokenmill.api.base_engine import start_engine
from tokenmill.api.facts import ModelFacts, facts_of
from tokenmill.api.metrics import LabelledMetrics
from tokenmill.catalog.library import change_mark
from tokenmill.catalog.library_settings import is_from_library, renewed
from tokenmill.catalog.schema import ModelEntry
from tokenmill.config.models import IdleTime
from tokenmill.contracts.errors import (
    BadRequestError,
    EngineDeadError,
    EngineStalledError,
    TokenmillError,
)
from tokenmill.frontend.model import model_tokenizers, sampling_resolvers
from tokenmill.kv_transfer.listener import Listener
from tokenmill.kv_transfer.microserving import Microserving
from tokenmill.loaders.sources.local_model import LocalModel, model_at
from tokenmill.loaders.sources.locate import find_on_disk
from tokenmill.loading.checkpoints import locate_model
from tokenmill.loading.load import PreparedModel, prepare_model
from tokenmill.loading.options import LoadOptions
from tokenmill.loading.sizing import MemoryQuota
from tokenmill.server.errors import ApiError, load_failed, shutting_down
from tokenmill.server.registry.base import ModelRegistry
from tokenmill.server.registry.budget import Budget
from tokenmill.server.registry.instance import Instance
from tokenmill.server.registry.jobs import Job, perform, warm_up, warm_up_grammars
from tokenmill.server.registry.status import Memory, ModelStatus, State, Status, counters_of
from tokenmill.server.registry.threads import in_own_thread
from tokenmill.server.settings import TransferSettings
from tokenmill.system.process_memory import collect_garbage, resident_bytes, settle_memory

logger = logging.getLogger(__name__)

# Until then a model that has failed to load gives the same error without another try.
_SECONDS_BEFORE_RETRY = 5.0
# The server counts as idle after this long without a request.
_PAUSE_SECONDS = 1.0


async def _if_possible(work: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):  # Memory may be too short for a thread.
        await in_own_thread(work)


class LocalModels(ModelRegistry):
    def __init__(
        self,
        entries: Iterable[ModelEntry],
        budget: Budget | None,
        idle_seconds: IdleTime = "never",
        enable_tracing: bool = False,
        needs_all: bool = False,
        transfer: TransferSettings | None = None,
        is_editable: bool = False,
    ) -> None:
        """With `needs_all`, a model that fails to preload or dies ends the server.

        `is_editable` says that the admin routes are on, and may add models.
        """
        super().__init__(entries)
        self._budget = budget
        self._idle_seconds = idle_seconds
        self._enable_tracing = enable_tracing
        self._needs_all = needs_all
        self._transfer = transfer
        self._is_editable = is_editable
        self._listener: Listener | None = None
        """A model and its replacement overlap in time, so they share the port for KV pages."""
        self._current: dict[str, Instance] = {}
        self._tasks: dict[Instance, asyncio.Task[None]] = {}
        self._instances: dict[str, list[Instance]] = {}
        """The keys of `_tasks` by model name, so that a listing need not scan them all."""
        self._failures: dict[str, tuple[float, Exception]] = {}
        self._replacements: dict[str, asyncio.Event] = {}
        self._has_started = self._is_closed = False
        self._load_lock = asyncio.Lock()
        self._edit_lock = asyncio.Lock()
        self._library_mark: bytes | None = None
        self._renewal_lock = asyncio.Lock()

    @property
    def batch_size(self) -> int:
        return max(1, sum(one.facts.batch_size for one in self._tasks if one.facts))

    @property
    def usable_bytes(self) -> int | None:
        return None if self._budget is None else self._budget.for_models

    def stored_model(self, name: str) -> LocalModel | None:
        with contextlib.suppress(TokenmillError, OSError):  # The model's own load reports that.
            if (entry := self.entries.get(name)) and (path := find_on_disk(entry.model)):
                return model_at(name, path)
        return None

    def is_outdated(self, name: str) -> bool:
        instance = self._current.get(name)
        if instance is None or instance.is_retired or (engine := instance.engine) is None:
            return False
        stored = self.stored_model(name)
        has_moved = stored is not None and stored.path != instance.path
        return has_moved or engine._slot.fingerprint.files_have_changed()

    async def notice_changes(self) -> None:
        """Follow a named model that `create` has replaced, since that deletes the old files."""
        if not any(map(is_from_library, self.entries.values())):
            return
        if (mark := change_mark()) == self._library_mark:
            return
        async with self._renewal_lock:
            if mark != self._library_mark:  # Requests that have waited share one renewal.
                for entry in list(self.entries.values()):
                    await self._renew(entry)
                self._library_mark = mark

    async def _renew(self, entry: ModelEntry) -> None:
        if not is_from_library(entry):
            return
        try:
            new = await asyncio.to_thread(renewed, entry)
        except (TokenmillError, OSError) as error:
            logger.warning("%s could not be updated from the library: %s", entry.name, error)
            return
        if new is not entry and self.entries.get(entry.name) is entry:
            logger.info("%s was replaced in the library. Its next request loads it.", entry.name)
            self._drop(entry.name)
            self._list(new)

    def is_loaded(self, name: str) -> bool:
        return self._state_of(name) == "ready"

    async def run(self, name: str, job: Job) -> AsyncGenerator[Any]:
        # Loading the old entry again would only be in its replacement's way.
        while name in self._replacements and self._state_of(name) != "ready":
            await self._replacements[name].wait()
        instance = self._instance_of(name)
        with instance.held(job.idle_seconds):
            engine = await instance.ready_engine()
            async with contextlib.aclosing(perform(engine, job, instance.microserving)) as results:
                async for result in results:
                    yield result

    async def describe(self, name: str) -> ModelFacts:
        entry = self.find(name).entry
        if name in self.facts:
            return self.facts[name]
        try:
            path = await in_own_thread(partial(locate_model, entry.model))
            async with self._prepared(entry, path) as prepared:
                facts = facts_of(prepared)
        except (TokenmillError, OSError) as error:
            failure = load_failed(name, error)
            logger.error("%s", failure.admin_message)
            self._record_failure(name, failure)
            raise failure from error
        if self.entries.get(name) is entry:
            self.facts[name] = facts
            self._failures.pop(name, None)
        return facts

    async def status(self) -> Status:
        metrics = {labels["model"]: values for labels, values in await self.metrics()}
        models = []
        for name, entry in self.entries.items():
            current, instances = self._current.get(name), self._instances_of(name)
            status = ModelStatus(
                name=name,
                adapters=list(entry.lora),
                state=self._state_of(name),
                error=str(self._failures[name][1]) if name in self._failures else None,
                open_requests=sum(instance.users for instance in instances),
                waiting_requests=sum(one.users for one in instances if not one.settled.is_set()),
                unloads_at=None if current is None else current.unloads_at,
                facts=self.facts.get(name),
                counters=counters_of(metrics[name]) if name in metrics else {},
                app=entry.predict.app,
                replicas=int(name in metrics),
            )
            models.append(status)
        budget = None if self._budget is None else self._budget.total
        return Status(models=models, memory=Memory(used=resident_bytes(), budget=budget))

    async def metrics(self) -> LabelledMetrics:
        by_name = {}
        for instance in list(self._tasks):
            if instance.engine is not None:
                with contextlib.suppress(TokenmillError):  # It has died, or is leaving.
                    by_name[instance.entry.name] = await instance.engine.metrics()
        return [({"model": name}, metrics) for name, metrics in by_name.items()]

    async def logs(self, name: str, lines: int) -> str:
        raise BadRequestError("A single server writes its log to standard error.")

    async def submit(self, entry: ModelEntry) -> None:
        async with self._edit_lock:
            self._refuse_taken_names(entry)
            self._retire_all(entry.name)
            self._failures.pop(entry.name, None)
            self._list(entry)

    async def put(self, entry: ModelEntry) -> None:
        async with self._edit_lock:
            self._refuse_taken_names(entry)
            instance = self._new_instance(entry)
            with instance.held(), self._replacing(entry.name):
                try:
                    await instance.ready_engine()
                except BaseException:
                    instance.retire()
                    raise
                self._retire_all(entry.name, but=instance)
                self._list(entry)
                self._record_facts(instance)
                self._current[entry.name] = instance
                self._failures.pop(entry.name, None)

    async def remove(self, name: str) -> None:
        async with self._edit_lock:
            leaving = self._drop(self.find(name).entry.name)
        await _wait_until_gone(leaving)

    async def unload(self, name: str) -> None:
        await _wait_until_gone(self._retire_all(name))

    async def start(self) -> None:
        wanted = [name for name, entry in self.entries.items() if entry.preload]
        for name in wanted:
            instance = self._instance_of(name)
            with instance.held():
                await instance.settled.wait()
            if instance.error is not None and self._needs_all:
                raise instance.error.__cause__ or instance.error
        if left := [name for name in wanted if self._state_of(name).startswith("unload")]:
            logger.warning("These preloaded models have been unloaded again: %s.", ", ".join(left))
        self._has_started = True

    def check(self) -> None:
        for instance in self._tasks:
            if instance.engine is None or instance.released.is_set():
                continue
            try:
                instance.engine.check()
            except EngineDeadError as error:
                if self._needs_all or isinstance(error, EngineStalledError):
                    raise
                instance.retire()  # The next request loads it again.

    def check_loadable(self) -> None:
        if self.follows_disk or len(self.entries) != 1:
            return
        (name,) = self.entries
        if name in self._failures:
            # No request comes to a server that is unhealthy, so this check starts the next try.
            self._instance_of(name)
            raise self._failures[name][1].with_traceback(None)

    async def close(self) -> None:
        self._is_closed = True
        for instance, task in list(self._tasks.items()):
            engine = instance.engine
            instance.fail(shutting_down())
            task.cancel()
            if engine is not None:
                await asyncio.to_thread(engine.terminate)
        if self._listener is not None:
            await self._listener.close()

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[None]:
        self._replacements[name] = asyncio.Event()
        try:
            yield
        finally:
            self._replacements.pop(name).set()

    def _drop(self, name: str) -> list[Instance]:
        """Stop serving a model. Its instances leave when their requests have ended."""
        self._unlist(name)
        self._current.pop(name, None)
        self._failures.pop(name, None)
        return self._retire_all(name)

    def _instances_of(self, name: str) -> list[Instance]:
        return self._instances.get(name, [])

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
        self._current[name] = self._new_instance(entry)
        return self._current[name]

    def _new_instance(self, entry: ModelEntry) -> Instance:
        if self._is_closed:
            raise shutting_down()
        idle = self._idle_seconds if entry.idle_seconds is None else entry.idle_seconds
        instance = Instance(entry, math.inf if idle == "never" else idle, self._notice_change)
        self._tasks[instance] = asyncio.create_task(self._run_instance(instance))
        self._instances.setdefault(entry.name, []).append(instance)
        return instance

    def _notice_change(self) -> None:
        if self._budget is not None:
            self._budget.notice_change()

    async def _run_instance(self, instance: Instance) -> None:
        try:
            await self._load(instance)
            async with self._open_transfers(instance) as instance.microserving:
                if self._current.get(instance.entry.name) is instance:
                    self._failures.pop(instance.entry.name, None)
                instance.settled.set()
                instance.release_if_idle()
                await self._finish_load_when_idle(instance)
                await instance.released.wait()
        except Exception as error:
            self._note_failure(instance, error)
        if instance.engine is not None:
            await asyncio.to_thread(instance.engine.terminate)
            logger.info("%s is unloaded.", instance.entry.name)
        instance.engine = instance.microserving = None
        await self._free_memory()
        self._forget(instance)
        instance.gone.set()
        self._notice_change()

    def _open_transfers(
        self, instance: Instance
    ) -> contextlib.AbstractAsyncContextManager[Microserving | None]:
        if (settings := self._transfer) is None or instance.engine is None:
            return contextlib.nullcontext()
        from tokenmill.server.registry.disaggregation import open_microserving  # httpx is slow.

        self._listener = self._listener or Listener(settings.host, settings.port, settings.secret)
        return open_microserving(instance.engine, settings, self._listener)

    def _refuse_taken_names(self, entry: ModelEntry) -> None:
        if self._transfer is not None and (others := self.entries.keys() - {entry.name}):
            raise BadRequestError(
                f"A server with --kv-transfer-address holds one model, and has {min(others)}."
            )
        super()._refuse_taken_names(entry)

    def _forget(self, instance: Instance) -> None:
        name = instance.entry.name
        del self._tasks[instance]
        self._instances[name].remove(instance)
        if not self._instances[name]:
            del self._instances[name]

    async def _load(self, instance: Instance) -> None:
        path = instance.path = await in_own_thread(partial(locate_model, instance.entry.model))
        facts = await self._load_if_room(instance, path)
        if instance.engine is None and self._budget is not None:
            if not await self._budget.make_room(instance, facts.memory_bytes, self._tasks):
                instance.retire()
                return
            instance.facts = facts
            await self._load_if_room(instance, path)
        assert instance.engine is not None
        await warm_up(instance.engine)
        self._record_facts(instance)
        await _if_possible(collect_garbage)

    async def _finish_load_when_idle(self, instance: Instance) -> None:
        """Index the vocabulary for grammars once the server is idle, since that holds the GIL."""
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(instance.released.wait(), _PAUSE_SECONDS)
                return
            since = time.monotonic() - _PAUSE_SECONDS
            if all(not one.users and one.last_used < since for one in self._tasks):
                break
        assert instance.engine is not None
        await _if_possible(partial(warm_up_grammars, instance.engine))
        if self._needs_all:
            await _if_possible(settle_memory)

    async def _free_memory(self) -> None:
        """Only a server of one model uses gc.freeze, as unfreezing would pause other models."""
        await _if_possible(settle_memory if self._needs_all else collect_garbage)

    async def _load_if_room(self, instance: Instance, path: Path) -> ModelFacts:
        """Load the model if it fits now. A wait must hold neither the lock nor a prepared model."""
        while True:
            async with self._prepared(instance.entry, path) as prepared:
                holder = (
                    self._first_to_leave_gpu(instance) if prepared.model.outgrows_card else None
                )
                if holder is None:
                    return await self._start_if_room(instance, prepared)
            del prepared
            holder.retire()
            await holder.gone.wait()

    async def _start_if_room(self, instance: Instance, prepared: PreparedModel) -> ModelFacts:
        facts, budget = facts_of(prepared), self._budget
        if budget is None or instance.size or budget.has_room(facts.memory_bytes, self._tasks):
            instance.facts = facts
            instance.engine = await in_own_thread(partial(start_engine, AsyncEngine, prepared))
        return facts

    def _first_to_leave_gpu(self, asker: Instance) -> Instance | None:
        """The model to evict so that `asker` fits the GPU: its old version, else an idle model."""

        def is_replaced(other: Instance) -> bool:
            return other.entry.name == asker.entry.name

        holders = (
            other
            for other in self._tasks
            if other.engine is not None and other.facts and other.facts.gpu_memory_bytes
            if is_replaced(other) or (other.settled.is_set() and not other.users)
            if _card_of(other.entry) == _card_of(asker.entry)
        )
        return min(holders, key=lambda one: (not is_replaced(one), one.last_used), default=None)

    def _record_facts(self, instance: Instance) -> None:
        name = instance.entry.name
        if self.entries.get(name) is instance.entry and instance.facts is not None:
            self.facts[name] = instance.facts

    @contextlib.asynccontextmanager
    async def _prepared(self, entry: ModelEntry, path: Path) -> AsyncGenerator[PreparedModel]:
        """Only one model is prepared and loaded at a time, which bounds the memory for that."""
        options = entry.load_options(self._enable_tracing)
        options = replace(
            options, kv_transfer=self._transfer is not None, expects_more_models=self._is_editable
        )
        async with self._load_lock:
            quota = None
            if self._budget is not None:
                others = [other for other in self.entries.values() if other.name != entry.name]
                quota = await asyncio.to_thread(self._budget.quota, entry, others)
            yield await in_own_thread(partial(_prepare, options, quota, path))

    def _note_failure(self, instance: Instance, error: Exception) -> None:
        name = instance.entry.name
        failure = error if isinstance(error, ApiError) else load_failed(name, error)
        if not self._needs_all or self._has_started:
            logger.error("%s", failure.admin_message or failure)
        if self._current.get(name) is instance and failure is not error:
            self._record_failure(name, failure)
        instance.fail(failure)

    def _record_failure(self, name: str, failure: Exception) -> None:
        self._failures[name] = (time.monotonic(), failure)
        # Ollama replaces a model's files without changing the mark, so the next request looks.
        self._library_mark = None


def _card_of(entry: ModelEntry) -> int:
    return int(entry.device.partition(":")[2] or 0)


async def _wait_until_gone(instances: Iterable[Instance]) -> None:
    for instance in instances:
        await instance.gone.wait()


def _prepare(options: LoadOptions, quota: MemoryQuota | None, path: Path) -> PreparedModel:
    """Prepare a model, and check its sampling defaults before any other is evicted for it."""
    prepared = prepare_model(options, quota, path)
    sampling_resolvers(prepared, model_tokenizers(prepared))
    return prepared
