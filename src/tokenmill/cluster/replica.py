"""One copy of a model, in a process that Ray Serve has placed."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import asdict, replace
from typing import Any

from ray import serve

from tokenmill.api.async_engine import AsyncEngine
from tokenmill.api.base_engine import start_engine
from tokenmill.api.facts import facts_of
from tokenmill.api.preparation import Allowance, prepare_model
from tokenmill.catalog.reading import entry_of
from tokenmill.catalog.schema import ModelEntry
from tokenmill.cluster import board
from tokenmill.cluster.ranks import ray_launcher
from tokenmill.cluster.starting import starting
from tokenmill.contracts.errors import TokenmillError
from tokenmill.parallel.launch import Launcher
from tokenmill.server.models.jobs import Job, perform, warm_up
from tokenmill.server.models.threads import in_own_thread
from tokenmill.server.process_memory import resident_bytes, settle_memory

# A message across Ray costs as much as a small model's token, so later chunks travel together.
_SECONDS_A_PARCEL = 0.08
_SECONDS_A_REPORT = 0.5


class Replica:
    async def __init__(self, fields: dict[str, Any], version: str) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        self._app, self._id = context.app_name, context.replica_id.unique_id
        self._requests = 0
        self._changed = asyncio.Event()
        with starting(self._app, version):
            entry = entry_of(fields)
            launcher = ray_launcher(entry)
            self._engine = await in_own_thread(lambda: self._load(entry, launcher, version))
            await warm_up(self._engine)
        settle_memory()
        self._changed.set()
        self._reporting = asyncio.create_task(self._report())

    async def reconfigure(self, posted: object) -> None:
        """The entry is posted for the ingress. What can change here brings new replicas."""

    async def check_health(self) -> None:
        self._engine.check()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        metrics = await self._engine.metrics()
        tokens = metrics["kv_cache_used_tokens"] + metrics["queued_tokens"]
        capacity = metrics["kv_cache_capacity_tokens"]
        return {"demand": tokens / capacity if capacity else 0.0}

    async def run(self, job: Job, prefix_keys: object) -> AsyncGenerator[list[Any]]:
        """Yields parcels of `perform`'s results. An error travels as the last of them."""
        self._requests += 1
        self._changed.set()
        try:
            async with contextlib.aclosing(_with_error(perform(self._engine, job))) as results:
                if job.is_whole:
                    yield [result async for result in results]
                    return
                async with contextlib.aclosing(_in_parcels(results)) as parcels:
                    async for parcel in parcels:
                        yield parcel
        finally:
            self._requests -= 1

    async def __del__(self) -> None:
        if hasattr(self, "_reporting"):
            self._reporting.cancel()
            await asyncio.to_thread(self._engine.terminate)
            board.erase(self._app, f"report/{self._id}")

    def _load(self, entry: ModelEntry, launcher: Launcher, version: str) -> AsyncEngine:
        options = entry.load_options()
        options = replace(
            options,
            config=replace(options.config, verbose=False),
            threads=None if entry.uses_gpu else entry.worker_threads,
        )
        if entry.workers > 1:
            options.config.tensor_parallel_shards = entry.shards
            options = replace(options, rank_launcher=launcher)
        memory = entry.workers * (entry.memory or 0)
        allowance = Allowance(memory, memory) if memory else None
        prepared = prepare_model(options, allowance)
        engine = start_engine(AsyncEngine, prepared)
        board.post(self._app, f"facts/{version}", facts_of(prepared).model_dump())
        return engine

    async def _report(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            metrics = await self._engine.metrics()
            if self._requests or metrics["running_sequences"] or metrics["waiting_sequences"]:
                self._changed.set()
            report = asdict(metrics) | {"requests": self._requests, "memory": resident_bytes()}
            await asyncio.to_thread(board.post, self._app, f"report/{self._id}", report)
            await asyncio.sleep(_SECONDS_A_REPORT)


async def _with_error(results: AsyncGenerator[Any]) -> AsyncGenerator[Any]:
    """Ray would wrap a raised error in a class of its own, with a traceback in its message."""
    async with contextlib.aclosing(results):
        try:
            async for result in results:
                yield result
        except TokenmillError as error:
            yield error


async def _in_parcels(results: AsyncIterator[Any]) -> AsyncGenerator[list[Any]]:
    """The prompt's count and the first chunk go at once, and so does the end."""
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
            parcel, unsent[:] = list(unsent), []
            sent, due = sent + len(parcel), time.monotonic() + _SECONDS_A_PARCEL
            if parcel:
                yield parcel
        gathering.result()
    finally:
        gathering.cancel()
        await asyncio.wait([gathering])
