"""Decides which of the stored jobs run on this server, and starts them."""

import asyncio
import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fastapi import FastAPI

from tokenmill.contracts.errors import BadRequestError
from tokenmill.server.batch_records import StoredJob
from tokenmill.server.batch_store import Account
from tokenmill.server.batches.job_run import JobRun
from tokenmill.server.batches.sending import RowSender
from tokenmill.server.errors import ApiError
from tokenmill.server.registry.base import ModelRegistry
from tokenmill.server.registry.threads import in_own_thread
from tokenmill.server.service import Service
from tokenmill.system import files

logger = logging.getLogger(__name__)

_MOST_JOBS_OF_A_KEY = 4
# A job may come from another server on the same folder, or wait for a model or a second try.
_SCAN_SECONDS = 30
_SWEEP_SECONDS = 3600


def served_name(models: ModelRegistry, name: object) -> str | None:
    with contextlib.suppress(ApiError, BadRequestError):
        return models.find(name).name
    return None


def missing_models(models: ModelRegistry, job: StoredJob) -> list[str]:
    return sorted(name for name in job.models if served_name(models, name) is None)


@dataclass
class _Running:
    account: Account
    owner: str
    task: asyncio.Task[None] = field(init=False)
    stop: threading.Event = field(default_factory=threading.Event)


class BatchWorker:
    """A caller's jobs run one after another, and those of different callers side by side."""

    def __init__(self, app: FastAPI) -> None:
        self._service: Service = app.state.service
        self._store = self._service.batches
        self._sender = RowSender(app)
        self._running: dict[str, _Running] = {}
        self._resting_until: dict[str, float] = {}
        self._scanning: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._scanning = asyncio.create_task(self._scan())

    async def stop(self) -> None:
        """Unfinished jobs stay on the disk, for the next start."""
        if self._scanning is not None:
            self._scanning.cancel()
        for running in self._running.values():
            running.stop.set()
        await asyncio.gather(*(running.task for running in self._running.values()))

    async def _scan(self) -> None:
        swept_at = -math.inf
        while True:
            self._store.changed.clear()
            try:
                self._start_jobs(await asyncio.to_thread(self._unfinished_jobs))
                if time.monotonic() > swept_at + _SWEEP_SECONDS:
                    swept_at = time.monotonic()
                    await asyncio.to_thread(self._store.remove_expired)
            except OSError as error:
                logger.error("The folder of batch jobs cannot be used: %s", error)
            timer = asyncio.get_running_loop().call_later(_SCAN_SECONDS, self._store.changed.set)
            await self._store.changed.wait()
            timer.cancel()

    def _unfinished_jobs(self) -> list[tuple[Account, StoredJob, bool]]:
        """Oldest first for each key, each with whether it has rows left to run."""
        return [
            (account, job, job.ending is None and account.cancelled_at(job_id) is None)
            for account in self._store.accounts().values()
            for job_id in account.unfinished_ids()
            if (job := account.job(job_id)) is not None
        ]

    def _start_jobs(self, jobs: list[tuple[Account, StoredJob, bool]]) -> None:
        accepted = self._store.accounts().values()
        for running in self._running.values():
            if running.account not in accepted:
                running.stop.set()
        now = time.monotonic()
        self._resting_until = {job: end for job, end in self._resting_until.items() if end > now}
        for account, job, has_rows_left in jobs:
            job_id = job.batch.id
            if job_id in self._running or job_id in self._resting_until:
                continue
            if has_rows_left and not self._may_run(account, job):
                continue
            lock = contextlib.ExitStack()
            if lock.enter_context(_locked(account.work_folder(job_id))):
                running = self._running[job_id] = _Running(account, job.owner)
                running.task = asyncio.create_task(self._run(running, job_id, lock))
            else:
                lock.close()

    def _may_run(self, account: Account, job: StoredJob) -> bool:
        owners = [one.owner for one in self._running.values() if one.account is account]
        has_room = len(owners) < _MOST_JOBS_OF_A_KEY and job.owner not in owners
        return has_room and not missing_models(self._service.models, job)

    async def _run(self, running: _Running, job_id: str, lock: contextlib.ExitStack) -> None:
        account, loop = running.account, asyncio.get_running_loop()

        def run() -> None:
            # It is read again, since the lock's last holder may have changed it.
            if (job := account.job(job_id)) is not None:
                if not job.has_ended:
                    JobRun(account, job, self._sender, loop, running.stop).run()
                if job.has_ended:
                    account.remove_work(job_id)

        try:
            with lock:
                await in_own_thread(run)
        except Exception:
            logger.exception("%s stopped on an unexpected error, and will be retried.", job_id)
        self._resting_until[job_id] = time.monotonic() + _SCAN_SECONDS
        del self._running[job_id]
        self._store.changed.set()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Whether this process has got the folder's lock, which the system frees when it ends."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = files.open_folder_to_lock(folder)
            stack.callback(os.close, descriptor)
            files.lock(descriptor)
        except (BlockingIOError, FileNotFoundError):
            yield False
        else:
            yield True
