"""Runs the server until it is signalled or its engine fails."""

import asyncio
import contextlib
import gc
import logging
import socket
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from tokenmill.api.async_engine import AsyncEngine
from tokenmill.contracts.errors import (
    BadRequestError,
    ConfigError,
    EngineDeadError,
    GenerationError,
)
from tokenmill.server.admission import Load
from tokenmill.server.app import create_app
from tokenmill.server.service import ServedModel, Service
from tokenmill.server.settings import ServerSettings

logger = logging.getLogger(__name__)

# Long enough for callers to get their errors, and for a health check to see the failure.
_SECONDS_AFTER_FAILURE = 2
_SECONDS_FOR_LAST_WRITES = 3
# Longer than clients and proxies keep an idle connection, so that they close it and not we.
_IDLE_CONNECTION_SECONDS = 75


def serve(name: str, load_engine: Callable[[], AsyncEngine], settings: ServerSettings) -> None:
    """Raises EngineDeadError if that is what ended it."""
    # A taken port shows before the load, and connections are refused until the model is ready.
    with _bind(settings.host, settings.port) as listener, load_engine() as engine:
        capacity = (engine.engine_config.max_num_sequence or 0) + settings.max_queue
        server = _Server(Service([ServedModel(name, engine)], settings, Load(capacity)))
        asyncio.run(server.warm_up_and_serve(listener))
    if server.failure is not None:
        raise server.failure


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # With the protocol named, asyncio sends each event at once, without Nagle's delay.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"Cannot listen on {host} port {port}: {reason}. Choose another --host or --port."
        ) from None
    return listener


async def _warm_up(engine: AsyncEngine) -> None:
    """Build what is built on first use, so that no request has to wait for it."""
    # A model may lack a chat template, or have a tokenizer that cannot be constrained.
    with contextlib.suppress(BadRequestError, GenerationError):
        await engine.completions.create(
            prompt=[0], max_tokens=1, response_format={"type": "json_object"}
        )
    with contextlib.suppress(BadRequestError, GenerationError):
        messages = [{"role": "user", "content": "Hello"}]
        await engine.chat.completions.create(messages=messages, max_tokens=1)
    await asyncio.to_thread(engine.reset)


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=_SECONDS_FOR_LAST_WRITES,
        )
        super().__init__(config)
        self.failure: EngineDeadError | None = None
        self._service = service
        self._deadline: float | None = None

    async def warm_up_and_serve(self, listener: socket.socket) -> None:
        for model in self._service.models:
            await _warm_up(model.engine)
        gc.freeze()  # A full collection over all that is loaded would pause every stream.
        await self.serve([listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            logger.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal starts to drain, and a second one ends the wait."""
        seconds = self._service.settings.drain_seconds if self._deadline is None else 0
        self._deadline = time.monotonic() + seconds
        self._service.load.is_draining = True

    async def on_tick(self, counter: int) -> bool:
        await super().on_tick(counter)
        self._notice_failure()
        if self._deadline is None:
            return False
        is_drained = self._service.load.in_progress == 0 and self.failure is None
        if not is_drained and time.monotonic() < self._deadline:
            return False
        for model in self._service.models:  # Open streams then end with an error event.
            await asyncio.to_thread(model.engine.terminate)
        return True

    def _notice_failure(self) -> None:
        if self.failure is not None:
            return
        try:
            for model in self._service.models:
                model.engine.check()
        except EngineDeadError as error:
            self.failure = error
            self._deadline = time.monotonic() + _SECONDS_AFTER_FAILURE
