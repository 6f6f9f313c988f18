"""The HTTP server, on the head node, with the cluster's models behind it. It may have replicas.

It listens by itself. Serve's proxy would add a hop to every token, and fixes its port for good.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from tokenmill.cluster.naming import INGRESS_APP
from tokenmill.cluster.peers import Peers
from tokenmill.cluster.ray_internals import own_replica_id
from tokenmill.cluster.remote_models import RemoteModels
from tokenmill.cluster.serve_state import read_apps
from tokenmill.cluster.shared_state import SharedResponses
from tokenmill.cluster.starting import starting
from tokenmill.config.option import from_environment
from tokenmill.contracts.errors import ClusterError
from tokenmill.server.runner import HttpServer
from tokenmill.server.service import Service
from tokenmill.server.settings import ServerSettings, ingress_settings


class _Server(HttpServer):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave the process's signals to Ray."""
        yield


class Ingress:
    async def __init__(self, fields: dict[str, Any], version: str) -> None:  # type: ignore[misc]
        self._peers = Peers(own_replica_id())
        self._models = RemoteModels(self._peers)
        with starting(INGRESS_APP, version):
            settings = _settings(fields)
            service = Service(self._models, settings)
            service.responses = SharedResponses()
            listener = await self._peers.join(settings.host, settings.port, service.load)
            url: asyncio.Future[str] = asyncio.get_running_loop().create_future()
            self._server = _Server(service, url.set_result)
            self._serving = asyncio.create_task(self._server.run_on(listener))
            started: list[asyncio.Future[Any]] = [url, self._serving]
            await asyncio.wait(started, return_when=asyncio.FIRST_COMPLETED)
            await self.check_health()
        self._peers.own.url = url.result()
        await self._peers.exchange()

    async def reconfigure(self, posted: dict[str, Any]) -> None:
        self._server.apply(_settings(posted["config"]))

    async def refresh(self) -> str | None:
        """Returns the URL, once every replica knows the models as they now are."""
        await self._models.refresh_everywhere()
        return self._peers.own.url

    async def remove(self, name: str) -> None:
        await self._models.remove(name)

    async def check_health(self) -> None:
        if self._serving.done():
            raise ClusterError(f"The server has ended: {self._serving.exception()!r}")

    async def __del__(self) -> None:
        if hasattr(self, "_serving"):
            with contextlib.suppress(ClusterError):
                app = (await asyncio.to_thread(read_apps)).get(INGRESS_APP)
                if app is not None and app.state != "unloading":
                    await self._server.leave_port()
            self._server.drain()
            await asyncio.wait([self._serving])
        await self._peers.leave()


def _settings(fields: dict[str, Any]) -> ServerSettings:
    """The ingress's settings. On Kubernetes the keys come from a secret, as variables."""
    return ingress_settings(from_environment(ServerSettings) | fields)
