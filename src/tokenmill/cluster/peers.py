"""Keeps one ingress replica in step with the others, through the shared actor."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable

from tokenmill.cluster import prefixes, shared_state
from tokenmill.cluster.ingress_table import IngressReport, PeerUpdate
from tokenmill.contracts.errors import ClusterError, ConfigError
from tokenmill.server.middleware.admission import Load
from tokenmill.server.runner import bind

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_EXCHANGES = 0.1
_SECONDS_BETWEEN_EXCHANGES_ALONE = 1.0
_SECONDS_TO_CATCH_UP = 60


class Peers:
    def __init__(self, replica: str) -> None:
        self.own = IngressReport()
        """This replica's report. The code that changes what it describes updates it."""
        self.others: list[IngressReport] = []
        self._replica = replica
        self._load = Load(lambda: 0)
        self._exchanging = asyncio.Lock()
        self._exchanges: asyncio.Task[None] | None = None

    async def join(self, host: str, port: int, load: Load) -> socket.socket:
        """Bind the port that all replicas share. The kernel spreads connections over them.

        SO_REUSEPORT alone would also share it with another cluster, so the first replica
        checks that it is free.
        """
        self._load, free_port, failure = load, None, None
        try:
            with bind(host, port) as probe:
                free_port = probe.getsockname()[1]
        except ConfigError as error:
            failure = error
        shared = await shared_state.call_async("join", self._replica, port, free_port)
        if shared is None:
            raise ConfigError(str(failure))
        self.own.asked_port, self.own.port = port, shared
        self._exchanges = asyncio.create_task(self._keep_exchanging())
        return bind(host, shared, is_shared=True)

    async def leave(self) -> None:
        if self._exchanges is None:
            return
        self._exchanges.cancel()
        with contextlib.suppress(ClusterError):
            await self.exchange()
            await shared_state.call_async("leave", self._replica)

    async def exchange(self) -> None:
        load = self._load
        async with self._exchanging:
            self.own.in_progress, self.own.refused = load.in_progress, load.refused
            self.own.tokens = load.tokens
            update: PeerUpdate = await shared_state.call_async(
                "exchange", self._replica, self.own, prefixes.table.take_new()
            )
            self.others = update.others
            load.in_progress_elsewhere = sum(other.in_progress for other in update.others)
            load.refused_everywhere, load.tokens_everywhere = update.refused, update.tokens
            for placement in update.placements:
                prefixes.table.learn(placement)

    def open_requests(self, model: str) -> int:
        return sum(report.open_requests[model] for report in (self.own, *self.others))

    def withdrawn(self) -> set[str]:
        return self.own.withdrawn.union(*(other.withdrawn for other in self.others))

    async def wait_for_all(self, is_done: Callable[[IngressReport], bool], seconds: float) -> None:
        """Wait until `is_done` holds for every replica's report, or the time is up."""
        deadline = time.monotonic() + seconds
        await self.exchange()
        while not all(map(is_done, (self.own, *self.others))) and time.monotonic() < deadline:
            await asyncio.sleep(_SECONDS_BETWEEN_EXCHANGES)
            await self.exchange()

    async def wait_for_refresh(self, since: float) -> None:
        await self.wait_for_all(lambda one: one.refreshed_at >= since, _SECONDS_TO_CATCH_UP)

    async def _keep_exchanging(self) -> None:
        while True:
            try:
                await self.exchange()
            except ClusterError as error:  # Requests go on with what is known.
                logger.warning("%s", error)
            await asyncio.sleep(
                _SECONDS_BETWEEN_EXCHANGES if self.others else _SECONDS_BETWEEN_EXCHANGES_ALONE
            )
