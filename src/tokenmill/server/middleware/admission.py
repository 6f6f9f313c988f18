"""Bounds the requests in progress, and cancels those whose client has left."""

import asyncio
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.contracts import limits
from tokenmill.server.errors import RETRY_SOON, ApiError, shutting_down
from tokenmill.server.middleware.request_log import note
from tokenmill.server.paths import AUDIO_PATHS, is_admin_path, is_upload_path

TokenCounts = Counter[tuple[str, str]]
"""Counts by the name of a key and the kind of token."""


@dataclass
class Load:
    capacity: Callable[[], int]
    most_in_progress: int = sys.maxsize
    """How many requests this process has the file descriptors for."""
    in_progress: int = 0
    refused: int = 0
    is_draining: bool = False
    in_progress_elsewhere: int = 0
    """The requests in the other replicas of a cluster's ingress, as last reported."""
    refused_everywhere: int | None = None
    """The refusals of all ingress replicas, this one included."""
    tokens: TokenCounts = field(default_factory=Counter)
    tokens_everywhere: TokenCounts | None = None

    @property
    def is_full(self) -> bool:
        lacks_descriptors = self.in_progress >= self.most_in_progress
        return lacks_descriptors or self.total_in_progress >= self.capacity()

    @property
    def total_tokens(self) -> TokenCounts:
        return self.tokens if self.tokens_everywhere is None else self.tokens_everywhere

    @property
    def total_in_progress(self) -> int:
        return self.in_progress + self.in_progress_elsewhere

    @property
    def total_refused(self) -> int:
        return self.refused if self.refused_everywhere is None else self.refused_everywhere


class Admission:
    """Counts only requests with a body, so that health and metrics answer under any load."""

    def __init__(self, app: ASGIApp, load: Load) -> None:
        self._app = app
        self._load = load

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _reads_body(scope):
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            self._admit(is_admin_path(scope["path"]))
            try:
                if scope["path"] in AUDIO_PATHS:
                    await self._run_after_upload(scope, receive, send)
                elif is_upload_path(scope["path"]):
                    await self._app(scope, receive, send)
                else:
                    await self._run(scope, await _read_body(request), receive, send)
            finally:
                self._load.in_progress -= 1
        except ApiError as error:
            await error.response(scope)(scope, receive, send)
        except ClientDisconnect:
            note(request, finish="client_left")

    def _admit(self, skips_queue: bool) -> None:
        load = self._load
        if load.is_draining:
            raise shutting_down()
        if load.is_full and not skips_queue:
            load.refused += 1
            message = f"The queue is full, with {load.total_in_progress} requests in progress."
            raise ApiError(429, message, code="queue_full", headers=RETRY_SOON)
        load.in_progress += 1

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        # After the body, the only message that can come is the disconnect.
        await _unless_client_leaves(self._app(scope, replay.get, send), receive())

    async def _run_after_upload(self, scope: Scope, receive: Receive, send: Send) -> None:
        """For a route that reads its own body in pieces, and then works for long."""
        has_arrived = asyncio.Event()

        async def read_piece() -> Message:
            message = await receive()
            if not message.get("more_body"):
                has_arrived.set()
            return message

        async def disconnect() -> None:
            await has_arrived.wait()
            await receive()

        await _unless_client_leaves(self._app(scope, read_piece, send), disconnect())


def _reads_body(scope: Scope) -> bool:
    """Ollama's DELETE /api/delete has a body, and so has llm-inference's GET /api/list_serving."""
    path = scope.get("path", "")
    return scope.get("method") in ("POST", "PUT") or path == "/api/delete" or is_admin_path(path)


async def _unless_client_leaves(answer: Awaitable[None], disconnect: Awaitable[object]) -> None:
    work, leaving = asyncio.ensure_future(answer), asyncio.ensure_future(disconnect)
    try:
        await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        work.cancel()
    await asyncio.wait([work])
    if work.cancelled():
        raise ClientDisconnect
    work.result()


async def _read_body(request: Request) -> bytes:
    def check_size(size: int) -> None:
        if size > limits.MAX_BODY_BYTES:
            raise ApiError(413, f"The body is over the limit of {limits.MAX_BODY_BYTES} bytes.")

    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for piece in request.stream():
        body += piece
        check_size(len(body))
    return bytes(body)
