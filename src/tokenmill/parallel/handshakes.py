"""Authenticates all who connect to a leader at once, so that no stranger holds up a rank."""

import contextlib
import logging
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from typing_extensions import Self

from tokenmill.parallel.link import HANDSHAKE_SECONDS, authenticate
from tokenmill.system.descriptors import most_unauthenticated
from tokenmill.system.logs import ThrottledLog

_log = ThrottledLog(logging.getLogger(__name__))

_POLL_SECONDS = 0.02
# While further connections may be waiting, a handshake gets only this long.
_SECONDS_WHEN_FULL = 0.5


@dataclass(eq=False)
class _Handshake:
    connection: socket.socket
    host: str
    started_at: float
    has_token: Future[bool]

    def break_off(self) -> None:
        with contextlib.suppress(OSError):  # The peer may have left.
            self.connection.shutdown(socket.SHUT_RDWR)
        self.has_token.exception()  # Its thread must let go of the socket before that is closed.
        self.connection.close()


class Handshakes:
    def __init__(self, listener: socket.socket, token: str) -> None:
        listener.settimeout(_POLL_SECONDS)
        self._listener = listener
        self._token = token
        self._most = most_unauthenticated()
        self._threads = ThreadPoolExecutor(self._most, "tokenmill-handshake")
        self._open: list[_Handshake] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for handshake in self._open:
            handshake.break_off()
        self._threads.shutdown()

    def next_rank(self) -> socket.socket | None:
        """A connection that has proved the token, or None after a short wait."""
        is_full = len(self._open) >= self._most
        too_old = time.monotonic() - (_SECONDS_WHEN_FULL if is_full else HANDSHAKE_SECONDS)
        for handshake in list(self._open):
            is_done = handshake.has_token.done()
            if is_done or handshake.started_at < too_old:
                self._open.remove(handshake)
                if is_done and handshake.has_token.result():
                    return handshake.connection
                handshake.break_off()
                _log.warning(
                    "%s does not have the ranks' token, and was turned away.", handshake.host
                )
        if is_full:
            time.sleep(_POLL_SECONDS)
        else:
            self._accept()
        return None

    def _accept(self) -> None:
        with contextlib.suppress(TimeoutError, ConnectionAbortedError):
            connection, (host, *_) = self._listener.accept()
            has_token = self._threads.submit(authenticate, connection, self._token, is_leader=True)
            self._open.append(_Handshake(connection, host, time.monotonic(), has_token))
