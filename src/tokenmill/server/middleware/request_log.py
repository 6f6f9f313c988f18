"""One log line for each request. It holds counts and names, and never text."""

import logging
import time
from collections.abc import Mapping

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.server.paths import HEALTH_PATHS, is_page_path

logger = logging.getLogger(__name__)

_NOTES = "tokenmill.notes"
_HEADERS = "tokenmill.headers"
# nginx's status for a client that left before it was answered.
_CLIENT_LEFT = 499
_POLLED_PATHS = (*HEALTH_PATHS, "/metrics", "/status", "/admin/server")


def note(request: HTTPConnection, **facts: object) -> None:
    request.scope.get(_NOTES, {}).update(facts)


def note_more(request: HTTPConnection, counts: Mapping[str, int]) -> None:
    """Adds to the earlier counts, since a request may run several jobs."""
    notes = request.scope.get(_NOTES, {})
    for name, count in counts.items():
        notes[name] = notes.get(name, 0) + count


def tell(request: HTTPConnection, name: str, value: object) -> None:
    """Log a fact, and add it to the header x-tokenmill-NAME unless the response has begun."""
    notes = request.scope.get(_NOTES, {})
    notes[name] = f"{notes[name]},{value}" if name in notes else value
    request.scope.get(_HEADERS, []).append((f"x-tokenmill-{name.replace('_', '-')}", str(value)))


def _add_headers(message: Message, told: list[tuple[str, str]]) -> None:
    headers = MutableHeaders(scope=message)
    for name, value in told:
        headers[name] = ",".join([*headers.getlist(name), value])


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        notes: dict[str, object] = {}
        told: list[tuple[str, str]] = []
        start, status = time.monotonic(), _CLIENT_LEFT

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if told and message["type"] == "http.response.start":
                _add_headers(message, told)
            await send(message)

        try:
            await self._app({**scope, _NOTES: notes, _HEADERS: told}, receive, watch)
        finally:
            path = scope.get("path", "")
            is_routine = (path in _POLLED_PATHS or is_page_path(path)) and status in (200, 304)
            logger.log(
                logging.DEBUG if is_routine else logging.INFO,
                "%s %s %d %.3fs%s",
                scope.get("method"),
                _printable(path),
                status,
                time.monotonic() - start,
                "".join(f" {name}={_printable(value)}" for name, value in notes.items()),
            )


def _printable(value: object) -> str:
    return str(value)[:200].encode("unicode_escape").decode()
