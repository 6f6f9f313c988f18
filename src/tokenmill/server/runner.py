"""Runs the server until it is signalled or its engine fails."""

import asyncio
import contextlib
import gc
import hmac
import logging
import socket
import time
from collections.abc import Callable
from types import FrameType

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.contracts.errors import ConfigError, EngineDeadError
from tokenmill.server.app import create_app
from tokenmill.server.batches.worker import BatchWorker
from tokenmill.server.bounded_server import BoundedServer, url_of
from tokenmill.server.middleware.callers import OWNER
from tokenmill.server.registry.base import ModelRegistry
from tokenmill.server.service import Service
from tokenmill.server.settings import ServerSettings
from tokenmill.system.process_memory import collect_garbage, limit_arenas
from tokenmill.system.server_sockets import SECRET_HEADER, published_socket
from tokenmill.system.sockets import prepare_to_bind, run_event_loop

logger = logging.getLogger(__name__)

_TICKS_A_COLLECTION = 100  # Ten seconds.
_TICKS_A_FULL_COLLECTION = 6000
# Long enough for callers to get their errors, and for a health check to see the failure.
_SECONDS_AFTER_FAILURE = 2
_SECONDS_FOR_LAST_WRITES = 3
_SECONDS_FOR_REQUESTS_UNDER_WAY = 0.5


def serve(
    models: ModelRegistry,
    settings: ServerSettings,
    on_listening: Callable[[str], None] = lambda url: None,
    serves_commands: bool = False,
) -> None:
    """Serve until a signal. Raises EngineDeadError if the engine's failure ended the server.

    With `serves_commands`, the user's `run`, `chat` and `ps` reach the server by a second socket.
    """
    # A taken port shows before a load, and connections are refused until preloads are done.
    limit_arenas()
    with bind(settings.host, settings.port) as listener:
        server = HttpServer(Service(models, settings), on_listening, serves_commands)
        run_event_loop(server.run_on(listener))
    if server.failure is not None:
        raise server.failure


def bind(host: str, port: int, is_shared: bool = False) -> socket.socket:
    """Bind a socket to the address. Processes that all set `is_shared` may share a port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # With the protocol named, asyncio sends each event at once, without Nagle's delay.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    prepare_to_bind(listener, is_shared)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"Cannot listen on {host} port {port}: {reason}. Choose another --host or --port."
        ) from None
    return listener


class HttpServer(BoundedServer):
    def __init__(
        self, service: Service, on_listening: Callable[[str], None], serves_commands: bool = False
    ) -> None:
        timeout = service.settings.client_timeout_seconds
        super().__init__(self._answer, service.load, timeout, _SECONDS_FOR_LAST_WRITES)
        self.failure: EngineDeadError | None = None
        self._service = service
        self._app = create_app(service)
        self._batches = BatchWorker(self._app)
        self._on_listening = on_listening
        self._serves_commands = serves_commands
        self._deadline: float | None = None
        self._owner_address: object = None
        self._owner_secret: str | None = None

    def apply(self, settings: ServerSettings) -> None:
        """Use new settings from the next request on. The address stays."""
        if settings != self._service.settings:
            self._service.settings = settings
            self.client_timeout_seconds = settings.client_timeout_seconds
            self._app = create_app(self._service)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        address = tuple(scope.get("server") or (None, None))
        if self._owner_secret is not None and address == self._owner_address:
            given = Headers(scope=scope).get(SECRET_HEADER, "")
            if not hmac.compare_digest(given.encode(), self._owner_secret.encode()):
                await Response(status_code=403)(scope, receive, send)
                return
            scope[OWNER] = True
        elif address[1] is None and self._serves_commands:  # Only the Unix socket has no port.
            scope[OWNER] = True
        await self._app(scope, receive, send)

    async def run_on(self, listener: socket.socket) -> None:
        try:
            gc.freeze()  # Collections then pass over the modules, which are most of the objects.
            await self._service.models.start()
            self._batches.start()
            with published_socket() if self._serves_commands else contextlib.nullcontext() as own:
                if own is not None:
                    self._owner_address, self._owner_secret = own.socket.getsockname(), own.secret
                await self.serve([listener] if own is None else [listener, own.socket])
        finally:
            await self._batches.stop()
            await self._service.models.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            if listener.getsockname() == self._owner_address:
                continue
            url = self._service.url = url_of(listener)
            logger.info("listening on %s", url)
            self._on_listening(url)

    async def leave_port(self) -> None:
        """Take no more requests, so that clients reconnect to the others that share the port."""
        self.stop_accepting()
        await asyncio.sleep(_SECONDS_FOR_REQUESTS_UNDER_WAY)
        for connection in list(self.server_state.connections):
            connection.shutdown()  # A busy one closes after its reply.

    def drain(self) -> None:
        """The first call starts to drain, and a second one ends the wait."""
        seconds = self._service.settings.drain_seconds if self._deadline is None else 0
        self._deadline = time.monotonic() + seconds
        self._service.load.is_draining = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.drain()

    async def on_tick(self, counter: int) -> bool:
        await super().on_tick(counter)
        self._notice_failure()
        # Python collects by the count of objects, but a few of them may hold a large request.
        if counter and counter % _TICKS_A_COLLECTION == 0:
            collect_garbage(only_young=counter % _TICKS_A_FULL_COLLECTION != 0)
        if self._deadline is None:
            return False
        await self._batches.stop()
        is_drained = self._service.load.in_progress == 0 and self.failure is None
        if not is_drained and time.monotonic() < self._deadline:
            return False
        await self._service.models.close()  # Open streams then end with an error event.
        return True

    def _notice_failure(self) -> None:
        if self.failure is not None:
            return
        try:
            self._service.models.check()
        except EngineDeadError as error:
            self.failure = error
            self._deadline = time.monotonic() + _SECONDS_AFTER_FAILURE
