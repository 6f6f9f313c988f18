"""uvicorn's server with a bound on its connections, and a deadline for all that a client does."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from tokenmill.server.http_connection import Awaited, HttpConnection
from tokenmill.server.middleware.admission import Load
from tokenmill.system import descriptors
from tokenmill.system.logs import ThrottledLog

logger = logging.getLogger(__name__)
_log = ThrottledLog(logger)

# Longer than clients and proxies keep an idle connection, so that they close it and not we.
_IDLE_CONNECTION_SECONDS = 75
# How far a client may be behind while others need its connection or its place in the queue.
_SECONDS_WHEN_FULL = {
    Awaited.NEXT_REQUEST: 0.5,
    Awaited.HEAD: 0.5,
    Awaited.BODY: 5.0,
    Awaited.READ: 5.0,
}
_MOST_CONNECTIONS_BEYOND_QUEUE = 4096
# The queue leaves this many connections to health checks and refusals.
_SPARE_CONNECTIONS = 8
_TICKS_A_SWEEP = 5
_SECONDS_BEFORE_NEXT_ACCEPT = 0.05
_SECONDS_TO_CANCEL_REQUESTS = 1


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class BoundedServer(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        load: Load,
        client_timeout_seconds: float,
        shutdown_seconds: int,
        descriptors_a_request: int = 1,
    ) -> None:
        """Connections that are still open `shutdown_seconds` into the shutdown are broken."""
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            http=HttpConnection,
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=shutdown_seconds + _SECONDS_TO_CANCEL_REQUESTS,
        )
        super().__init__(config)
        self.client_timeout_seconds = client_timeout_seconds
        self._load = load
        self._shutdown_seconds = shutdown_seconds
        self._descriptors_a_request = descriptors_a_request
        self._most_connections = 0
        self._acceptors: list[_Acceptor] = []
        self._opening: set[asyncio.Task[Any]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # asyncio's own server accepts until no descriptor is left.
        self._share_descriptors()
        for listener in sockets or ():
            listener.listen(self.config.backlog)
            self._acceptors.append(_Acceptor(listener, self._make_room, self._open))

    def stop_accepting(self) -> None:
        while self._acceptors:
            self._acceptors.pop().close()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.stop_accepting()
        await asyncio.gather(*self._opening)
        # uvicorn would cancel their requests instead, and log a traceback for each.
        timer = asyncio.get_running_loop().call_later(self._shutdown_seconds, self._abort_all)
        await super().shutdown(sockets)
        timer.cancel()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_A_SWEEP == 0:
            timeouts = self._timeouts()
            for connection, awaited, seconds in self._lagging():
                if seconds > timeouts[awaited]:
                    connection.time_out(awaited)
        return await super().on_tick(counter)

    def _timeouts(self) -> dict[Awaited, float]:
        timeouts = dict.fromkeys(Awaited, self.client_timeout_seconds)
        timeouts[Awaited.NEXT_REQUEST] = _IDLE_CONNECTION_SECONDS
        if self._load.is_full:
            for awaited in (Awaited.BODY, Awaited.READ):  # These hold a place in the queue.
                timeouts[awaited] = min(timeouts[awaited], _SECONDS_WHEN_FULL[awaited])
        return timeouts

    def _share_descriptors(self) -> None:
        descriptors.raise_small_default_limit()
        connections = descriptors.descriptors_for_clients() // self._descriptors_a_request
        self._load.most_in_progress = max(1, connections - _SPARE_CONNECTIONS)
        self._most_connections = self._load.most_in_progress + _SPARE_CONNECTIONS
        if self._load.most_in_progress < self._load.capacity() and descriptors.can_raise_limit():
            logger.warning(
                "The limit of %d open files leaves room for %d requests at a time, and more "
                "get 429. Raise it with `ulimit -n`.",
                descriptors.descriptor_limit(),
                self._load.most_in_progress,
            )

    def _make_room(self) -> bool:
        """Whether a connection may be accepted now. If not, those furthest behind are closed."""
        most = min(self._most_connections, self._load.capacity() + _MOST_CONNECTIONS_BEYOND_QUEUE)
        if len(self.server_state.connections) + len(self._opening) < most:
            return True
        overdue = [lag for lag in self._lagging() if lag[2] > _SECONDS_WHEN_FULL[lag[1]]]
        overdue.sort(key=lambda lag: _SECONDS_WHEN_FULL[lag[1]] - lag[2])
        for connection, awaited, _ in overdue[: most // 2]:
            connection.time_out(awaited)
        if overdue:
            _log.warning("All %d connections are taken, so idle and slow ones are closed.", most)
        return False

    def _open(self, accepted: socket.socket) -> None:
        async def connect() -> None:
            connection = HttpConnection(self.config, self.server_state, app_state={})
            try:
                await loop.connect_accepted_socket(lambda: connection, accepted)
            except OSError:  # The client has left already.
                accepted.close()

        loop = asyncio.get_running_loop()
        task = loop.create_task(connect())
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

    def _connections(self) -> list[HttpConnection]:
        return cast(list[HttpConnection], list(self.server_state.connections))

    def _lagging(self) -> Iterator[tuple[HttpConnection, Awaited, float]]:
        for connection in self._connections():
            if (lag := connection.lag()) is not None:
                yield connection, *lag

    def _abort_all(self) -> None:
        for connection in self._connections():
            connection.transport.abort()


class _Acceptor:
    """Accepts connections while there is room. The others wait in the system's backlog."""

    def __init__(
        self,
        listener: socket.socket,
        make_room: Callable[[], bool],
        on_accepted: Callable[[socket.socket], None],
    ) -> None:
        self._listener = listener
        self._make_room = make_room
        self._on_accepted = on_accepted
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        listener.setblocking(False)
        self._watch()

    def close(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _watch(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            while self._make_room():
                self._on_accepted(self._listener.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            _log.warning("A connection could not be accepted: %s.", error.strerror)
        self._loop.remove_reader(self._listener.fileno())
        self._pause = self._loop.call_later(_SECONDS_BEFORE_NEXT_ACCEPT, self._watch)
