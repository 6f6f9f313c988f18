"""The single server, on the head node, with the cluster's models behind it.

It listens by itself. Serve's proxy would add a hop to every token, and fixes its port for good.
"""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from typing import Any

from tokenmill.cluster import board
from tokenmill.cluster.naming import INGRESS_APP
from tokenmill.cluster.remote_models import RemoteModels
from tokenmill.cluster.starting import starting
from tokenmill.contracts.errors import ClusterError
from tokenmill.server.runner import HttpServer, bind
from tokenmill.server.service import Service
from tokenmill.server.settings import ServerSettings


class _Server(HttpServer):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are Ray's."""
        yield


class Ingress:
    async def __init__(self, fields: dict[str, Any], version: str) -> None:  # type: ignore[misc]
        self._models = RemoteModels()
        with starting(INGRESS_APP, version):
            settings = _settings(fields)
            listener = bind(settings.host, settings.port)
            url: asyncio.Future[str] = asyncio.get_running_loop().create_future()
            self._server = _Server(Service(self._models, settings), url.set_result)
            self._serving = asyncio.create_task(self._server.run_on(listener))
            started: list[asyncio.Future[Any]] = [url, self._serving]
            await asyncio.wait(started, return_when=asyncio.FIRST_COMPLETED)
            await self.check_health()
        board.post(INGRESS_APP, "url", url.result())

    async def reconfigure(self, posted: dict[str, Any]) -> None:
        self._server.apply(_settings(posted["config"]))

    async def refresh(self) -> None:
        await self._models.refresh()

    async def remove(self, name: str) -> None:
        await self._models.remove(name)

    async def check_health(self) -> None:
        if self._serving.done():
            raise ClusterError(f"The server has ended: {self._serving.exception()!r}")

    async def __del__(self) -> None:
        if hasattr(self, "_serving"):
            self._server.drain()
            await asyncio.wait([self._serving])


def _settings(fields: dict[str, Any]) -> ServerSettings:
    """On Kubernetes the keys come from a secret, as variables."""
    keys = {name: os.environ.get(f"TOKENMILL_{name.upper()}") for name in ("api_key", "admin_key")}
    given: dict[str, Any] = keys | fields
    return ServerSettings(**given)
