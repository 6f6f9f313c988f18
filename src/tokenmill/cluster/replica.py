"""One copy of a model, in a process that Ray Serve has placed."""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextvars import ContextVar
from dataclasses import asdict, replace
from typing import Any, NoReturn

from tokenmill.api.async_engine import AsyncEngine
from tokenmill.api.base_engine import start_engine
from tokenmill.api.facts import facts_of
from tokenmill.catalog.reading import entry_of
from tokenmill.catalog.schema import ModelEntry, Pool
from tokenmill.cluster import shared_state
from tokenmill.cluster.naming import app_of
from tokenmill.cluster.prefill_pool import PrefillClient
from tokenmill.cluster.ranks import ray_launcher
from tokenmill.cluster.ray_internals import own_address, own_replica_id
from tokenmill.cluster.starting import starting
from tokenmill.contracts.errors import ClusterError, EngineDeadError, TokenmillError
from tokenmill.frontend.events import Error
from tokenmill.kv_transfer import KvTransfer, PrefillOrder
from tokenmill.loading.load import prepare_model
from tokenmill.loading.sizing import MemoryQuota
from tokenmill.parallel.launch import Launcher
from tokenmill.server.registry.jobs import Job, perform, warm_up, warm_up_grammars
from tokenmill.server.registry.threads import in_own_thread
from tokenmill.system.process_memory import resident_bytes, settle_memory

logger = logging.getLogger(__name__)

# A message across Ray costs as much as a small model's token, so later chunks travel together.
_SECONDS_A_BATCH = 0.08
_SECONDS_A_REPORT = 0.5
# An idle replica reports too, in case the shared actor has restarted.
_SECONDS_AN_IDLE_REPORT = 10

# The prefix keys of the request that is being run, by which the prefill pool is routed too.
_prefix_keys: ContextVar[list[int] | None] = ContextVar("prefix_keys", default=None)


class Replica:
    """What the replicas of both pools do: load the model, and report on it."""

    pool: Pool

    async def __init__(self, fields: dict[str, Any], version: str) -> None:  # type: ignore[misc]
        self._app, self._id = app_of(fields["name"], self.pool), own_replica_id()
        self._version = version
        self._requests = 0
        self._changed = asyncio.Event()
        self._transfer: KvTransfer | None = None
        self._secret = secrets.token_hex(32)
        with starting(self._app, version):
            await self._start(entry_of(fields))
            await self._report()
        settle_memory()
        self._reporting = asyncio.create_task(self._keep_reporting())

    async def reconfigure(self, posted: dict[str, Any]) -> None:
        """Serve calls this with the entry, at the start and for changes that keep the replica."""

    async def check_health(self) -> None:
        self._engine.check()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        metrics = await self._engine.metrics()
        tokens = metrics["kv_cache_used_tokens"] + metrics["queued_tokens"]
        capacity = metrics["kv_cache_capacity_tokens"]
        return {"demand": tokens / capacity if capacity else 0.0}

    async def __del__(self) -> None:
        if hasattr(self, "_reporting"):
            self._reporting.cancel()
            if self._transfer is not None:
                await self._transfer.close()
            await asyncio.to_thread(self._engine.terminate)
            await shared_state.call_async("erase", self._app, f"report/{self._id}")

    async def _start(self, entry: ModelEntry) -> None:
        own, transfers = entry.pools[self.pool], entry.prefill is not None
        launcher = ray_launcher(own)
        self._engine = await in_own_thread(lambda: self._load(own, launcher, transfers))
        await warm_up(self._engine)
        await in_own_thread(lambda: warm_up_grammars(self._engine))
        if transfers:
            self._transfer = KvTransfer(self._engine, self._secret)

    def _load(self, entry: ModelEntry, launcher: Launcher, transfers: bool) -> AsyncEngine:
        options = entry.load_options()
        options = replace(
            options,
            config=replace(options.config, verbose=False),
            threads=None if entry.uses_gpu else entry.worker_threads,
            kv_transfer=transfers,
        )
        if entry.workers > 1:
            options.config.tensor_parallel_shards = entry.shards
            options = replace(options, rank_launcher=launcher)
        # The quota is that of the first stage's workers. A lone worker holds all stages.
        memory = min(entry.workers, entry.shards) * (entry.memory or 0)
        quota = MemoryQuota(memory, memory) if memory else None
        prepared = prepare_model(options, quota)
        self._facts = facts_of(prepared).model_dump()
        return start_engine(AsyncEngine, prepared)

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        self._requests += 1
        self._changed.set()
        try:
            yield
        finally:
            self._requests -= 1
            self._changed.set()

    async def _report(self) -> None:
        metrics = await self._engine.metrics()
        levels = ("running_sequences", "waiting_sequences", "reserved_pages")
        if self._requests or any(metrics[name] for name in levels):
            self._changed.set()
        report = asdict(metrics) | {"requests": self._requests, "memory": resident_bytes()}
        values = {f"report/{self._id}": report, f"facts/{self._version}": self._facts}
        await shared_state.call_async("put", self._app, values)

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_A_REPORT)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _SECONDS_AN_IDLE_REPORT)
            self._changed.clear()
            try:
                await self._report()
            except ClusterError as error:
                logger.warning("%s", error)


class DecodeReplica(Replica):
    """Answers requests. It computes their prompts too, but for those that a prefill pool takes."""

    pool = "decode"

    async def reconfigure(self, posted: dict[str, Any]) -> None:
        prefill = entry_of(posted["config"]).prefill
        if self._transfer is not None and prefill is not None:
            self._transfer.offload(self._request_prefill, min_tokens=prefill.min_prompt_tokens)

    async def run(self, job: Job, prefix_keys: list[int] | None) -> AsyncGenerator[list[Any]]:
        """Yields batches of `perform`'s results. An error travels as the last of them."""
        _prefix_keys.set(prefix_keys)
        with self._counted():
            async with contextlib.aclosing(_with_error(perform(self._engine, job))) as results:
                if job.is_whole:
                    yield [result async for result in results]
                    return
                async with contextlib.aclosing(_in_batches(results)) as batches:
                    async for batch in batches:
                        yield batch

    async def _start(self, entry: ModelEntry) -> None:
        await super()._start(entry)
        self._prefill_pool = PrefillClient(entry.name)
        if self._transfer is not None:
            await self._transfer.listen(own_address(), port=0)

    async def _request_prefill(self, order: PrefillOrder) -> None:
        """Each decoder has a secret of its own, which only these calls carry."""
        await self._prefill_pool.prefill(order.ticket, _prefix_keys.get(), self._secret)


class PrefillReplica(Replica):
    """Computes prompts for decoders. The router reads the second argument of every call."""

    pool = "prefill"

    async def prefill(
        self, ticket: str, prefix_keys: object, secret: str
    ) -> AsyncGenerator[TokenmillError | None]:
        """Yields None as it accepts the call, and later the error if the transfer fails."""
        assert self._transfer is not None
        with self._counted():
            yield None
            try:
                await self._transfer.send(ticket, secret)
            except TokenmillError as error:
                yield error

    async def wake(self, ticket: None, prefix_keys: None) -> None:
        """A call that waits for a replica makes Serve start one."""


async def _with_error(results: AsyncGenerator[Any]) -> AsyncGenerator[Any]:
    """Yield an error as a value. Ray would wrap a raised one, and add a traceback to its text."""
    async with contextlib.aclosing(results):
        try:
            async for result in results:
                yield result
        except EngineDeadError as error:
            _exit_process(error)
        except TokenmillError as error:
            yield Error(error)


def _exit_process(cause: EngineDeadError) -> NoReturn:
    """Exit at once, or Serve would route retries here until three health checks had failed."""
    logger.error("The replica ends: %s", cause)
    logging.shutdown()
    os._exit(1)


async def _in_batches(results: AsyncIterator[Any]) -> AsyncGenerator[list[Any]]:
    """Group results into batches. The first two results and the last are sent without delay."""
    unsent: list[Any] = []
    has_news = asyncio.Event()

    async def gather() -> None:
        try:
            async for result in results:
                unsent.append(result)
                has_news.set()
        finally:
            has_news.set()

    gathering, sent, due = asyncio.create_task(gather()), 0, 0.0
    try:
        while unsent or not gathering.done():
            await has_news.wait()
            if sent >= 2 and (left := due - time.monotonic()) > 0:
                await asyncio.wait([gathering], timeout=left)
            has_news.clear()
            batch, unsent[:] = list(unsent), []
            sent, due = sent + len(batch), time.monotonic() + _SECONDS_A_BATCH
            if batch:
                yield batch
        gathering.result()
    finally:
        gathering.cancel()
        await asyncio.wait([gathering])
