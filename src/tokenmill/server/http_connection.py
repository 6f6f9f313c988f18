"""One client's connection, which knows what the server awaits from it, and for how long."""

import asyncio
import contextlib
import enum
import http
import logging
import time
from collections import deque
from typing import Any

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from tokenmill.server.errors import ApiError
from tokenmill.server.http_protocol import HttpProtocol
from tokenmill.system.descriptors import unacknowledged_bytes
from tokenmill.system.logs import ThrottledLog
from tokenmill.system.sockets import reset_on_close

_log = ThrottledLog(logging.getLogger(__name__))

# A client that sends a body or reads a reply more slowly than this falls behind.
_SLOWEST_BYTES_A_SECOND = 4096
_LARGEST_HEAD_BYTES = 64 << 10
_MOST_PIPELINED_REQUESTS = 64
# The parser cannot be stopped within a piece, so the two limits above are checked between pieces.
_PIECE_BYTES = 4096


class Awaited(enum.Enum):
    """What a client has to do next. Each value ends the sentence "The client did not ..."."""

    NEXT_REQUEST = "send another request"
    HEAD = "send a request's headers"
    BODY = "send a request's body"
    READ = "read its reply"


class HttpConnection(HttpProtocol):
    """Measures how far its client is behind. The server decides when that is too far."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._is_idle = False
        self._head_bytes = 0
        # Each byte that the client sends or reads advances these times, up to the present.
        self._awaits_input_since = time.monotonic()
        self._awaits_read_since: float | None = None
        self._unread_bytes = 0

    def lag(self) -> tuple[Awaited, float] | None:
        """What the client has to do, and the seconds it is behind. None on the server's turn."""
        now = time.monotonic()
        if self._awaits_read_since is not None:
            before, self._unread_bytes = self._unread_bytes, self._count_unread_bytes()
            read = max(0, before - self._unread_bytes)
            self._awaits_read_since = _credited(self._awaits_read_since, read)
            return Awaited.READ, now - self._awaits_read_since
        if not self._unanswered:
            awaited = Awaited.NEXT_REQUEST if self._is_idle else Awaited.HEAD
            return awaited, now - self._awaits_input_since
        oldest = self._unanswered[0]
        if oldest.more_body and not (self.flow.read_paused or oldest.waiting_for_100_continue):
            return Awaited.BODY, now - self._awaits_input_since
        self._awaits_input_since = now  # A slow disk, say, is not the client's delay.
        return None

    def time_out(self, awaited: Awaited) -> None:
        """Close the connection, with a 408 if the client is in the middle of a request."""
        problem = f"did not {awaited.value} in time"
        if awaited is Awaited.NEXT_REQUEST:
            self.transport.close()
        elif awaited is Awaited.BODY or (awaited is Awaited.HEAD and self._head_bytes):
            self._refuse(408, problem)
        else:
            self._drop(problem)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Writing is then paused exactly while the system's buffer takes no more.
        transport.set_write_buffer_limits(high=0)

    def connection_lost(self, exc: Exception | None) -> None:
        # uvicorn tells only the newest of pipelined requests, and the oldest is the one that runs.
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        self._unanswered.clear()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_idle:
            self._await_input(is_idle=False)
        for start in range(0, len(data), _PIECE_BYTES):
            if self.transport.is_closing():
                return
            piece = data[start : start + _PIECE_BYTES]
            self._head_bytes += len(piece)  # A body, or the end of a head, zeroes it.
            super().data_received(piece)
            if self._head_bytes > _LARGEST_HEAD_BYTES:
                self._refuse(431, f"sent headers of more than {_LARGEST_HEAD_BYTES} bytes")
            elif len(self._unanswered) > _MOST_PIPELINED_REQUESTS:
                self._drop(f"sent more than {_MOST_PIPELINED_REQUESTS} requests ahead")

    def on_headers_complete(self) -> None:
        earlier = self.cycle
        super().on_headers_complete()
        if self.cycle is not earlier:
            self._unanswered.append(self.cycle)
        self._head_bytes = 0
        self._await_input(is_idle=False)

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._head_bytes = 0
        if self._unanswered:  # The rest of a refused request does not extend the deadline.
            self._awaits_input_since = _credited(self._awaits_input_since, len(body))

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if not self._unanswered:
            self._await_input(is_idle=True)

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        self._await_input(is_idle=not self._unanswered)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._awaits_read_since = time.monotonic()
        self._unread_bytes = self._count_unread_bytes()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._awaits_read_since = None

    def _await_input(self, is_idle: bool) -> None:
        self._is_idle = is_idle
        self._awaits_input_since = time.monotonic()

    def _count_unread_bytes(self) -> int:
        """The system's buffer counts too: it takes more only after megabytes have been read."""
        descriptor = self.transport.get_extra_info("socket").fileno()
        return self.transport.get_write_buffer_size() + unacknowledged_bytes(descriptor)

    def _refuse(self, status: int, problem: str) -> None:
        """Answer without the application, and close."""
        if self._unanswered and self._unanswered[0].response_started:
            self._drop(problem)
            return
        path = self._unanswered[0].scope["path"] if self._unanswered else ""
        body = ApiError(status, f"The client {problem}.").response({"path": path}).body
        head = (
            f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}\r\nconnection: close\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self._warn(problem)
        self.transport.write(head.encode() + body)
        self.transport.abort()

    def _drop(self, problem: str) -> None:
        """A reset frees the system's buffer, and no client takes it for the end of a reply."""
        self._warn(problem)
        if self._awaits_read_since is not None or self._unanswered:
            with contextlib.suppress(OSError):
                reset_on_close(self.transport.get_extra_info("socket"))
        self.transport.abort()

    def _warn(self, problem: str) -> None:
        host = self.client[0] if self.client else "an unknown address"
        _log.warning(f"The client at %s {problem}, and was disconnected.", host)


def _credited(since: float, moved_bytes: int) -> float:
    return min(time.monotonic(), since + moved_bytes / _SLOWEST_BYTES_A_SECOND)
