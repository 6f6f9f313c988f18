"""One log line for each request. It holds counts and names, and never text."""

import logging
import time
from collections.abc import Mapping

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.server.paths import HEALTH_PATHS, is_page_path

logger = logging.getLogger(__name__)

_NOTES = "tokenmill.notes"
# nginx's status for a client that left before it was answered.
_CLIENT_LEFT = 499
_POLLED_PATHS = (*HEALTH_PATHS, "/metrics", "/status")


def note(request: Request, **facts: object) -> None:
    request.scope.get(_NOTES, {}).update(facts)


def note_more(request: Request, counts: Mapping[str, int]) -> None:
    """Adds to the earlier counts, since a request may run several jobs."""
    notes = request.scope.get(_NOTES, {})
    for name, count in counts.items():
        notes[name] = notes.get(name, 0) + count


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        notes: dict[str, object] = {}
        start, status = time.monotonic(), _CLIENT_LEFT

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app({**scope, _NOTES: notes}, receive, watch)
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
