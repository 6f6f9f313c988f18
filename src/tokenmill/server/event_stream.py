"""Streamed responses, with keep-alives."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.server.errors import ApiError, as_api_error, openai_body
from tokenmill.server.middleware.request_log import note

# Events that piled up while their client did not read would otherwise hold the event loop.
_EVENTS_A_TURN = 4


def sse(data: str, name: str | None = None) -> str:
    """One server-sent event."""
    return f"data: {data}\n\n" if name is None else f"event: {name}\ndata: {data}\n\n"


def openai_error_event(error: ApiError) -> str:
    return sse(json.dumps(openai_body(error)))


async def with_failure(
    request: Request, events: AsyncGenerator[str], describe: Callable[[ApiError], str]
) -> AsyncGenerator[str]:
    """Pass on `events`, and end with a failure's description, since the status has been sent."""
    try:
        async for text in events:
            yield text
    except Exception as error:
        failure = as_api_error(error)
        note(request, finish="error", error=failure.code)
        yield describe(failure)


class EventStream(Response):
    def __init__(
        self,
        events: AsyncGenerator[str],
        close: Callable[[], Awaitable[None]],
        keep_alive_seconds: float,
        headers: Mapping[str, str],
        keep_alive: str = ": keep-alive\n\n",
        media_type: str = "text/event-stream",
    ) -> None:
        """`close` is awaited however the stream ends, even before its first event."""
        self.status_code = 200
        self.background = None
        self.media_type = media_type
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **headers})
        self._events = events
        self._close = close
        self._keep_alive_text = keep_alive
        self._keep_alive_seconds = keep_alive_seconds
        self._last_sent = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.push_async_callback(self._close)
            cleanup.push_async_callback(self._events.aclose)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            cleanup.callback(asyncio.create_task(self._keep_alive(send)).cancel)
            written = 0
            async for text in self._events:
                await self._write(send, text)
                written += 1
                if written % _EVENTS_A_TURN == 0:
                    await asyncio.sleep(0)
        await send({"type": "http.response.body"})

    async def _write(self, send: Send, text: str) -> None:
        self._last_sent = time.monotonic()
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            left = self._last_sent + self._keep_alive_seconds - time.monotonic()
            await (asyncio.sleep(left) if left > 0 else self._write(send, self._keep_alive_text))
