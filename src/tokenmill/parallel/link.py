"""The connection between two ranks. It carries JSON and plain bytes."""

import contextlib
import hmac
import json
import secrets
import socket
import struct
import threading
import time
from typing import Any

from tokenmill.config.stall_timeout import stall_seconds
from tokenmill.contracts.errors import EngineDeadError
from tokenmill.system import sockets

_HEADER = struct.Struct("<cQ")
_MESSAGE, _BYTES, _FAILURE, _READY = b"M", b"B", b"F", b"R"
# A larger frame waits until the reader is ready. Left unread, it would make a busy rank look lost.
_LARGEST_UNASKED = 1 << 15
_LARGEST_MESSAGE = 1 << 24
_SECRET_BYTES = 32
HANDSHAKE_SECONDS = 5
# Waking a sleeping process takes longer than the usual wait between two steps.
_SPINNING_SECONDS = 0.002


class RankError(EngineDeadError):
    """Another rank has failed, or is gone."""


def authenticate(connection: socket.socket, token: str, is_leader: bool) -> bool:
    """Whether the other side has the same token, by an HMAC challenge that never sends it."""

    def proof(as_leader: bool, own: bytes, other: bytes) -> bytes:
        return hmac.digest(token.encode(), bytes([as_leader]) + own + other, "sha256")

    def swap(data: bytes) -> bytes:
        connection.sendall(data)
        received = b""
        while len(received) < len(data) and (piece := connection.recv(len(data) - len(received))):
            received += piece
        return received

    # A leader accepts no connection until it has started all ranks.
    connection.settimeout(HANDSHAKE_SECONDS if is_leader else stall_seconds())
    try:
        theirs = swap(ours := secrets.token_bytes(_SECRET_BYTES))
        given = swap(proof(is_leader, ours, theirs))
    except OSError:
        return False
    return hmac.compare_digest(given, proof(not is_leader, theirs, ours))


class Link:
    """A TCP connection to a peer. One thread reads it, and once it `streams` another may write."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        self.peer = peer
        self.own_host: str = connection.getsockname()[0]
        self.peer_host: str = connection.getpeername()[0]
        self.is_local = self.peer_host == self.own_host
        self.streams = False
        """Both sides set it at the same point of their exchange, and promise a thread that always
        reads. Large frames then need no permission, and a wait does not spin."""
        self._socket = connection
        self._stall_seconds = stall_seconds()
        self._writing = threading.Lock()
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sockets.notice_silent_peer(connection)

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def is_open(self) -> bool:
        return sockets.is_connected(self._socket)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def send(self, message: object, data: bytes | None = None) -> None:
        """The other side takes `data` with `receive_bytes`, after the message."""
        frames = [(_MESSAGE, json.dumps(message).encode())]
        self._send(frames if data is None else [*frames, (_BYTES, data)])

    def send_failure(self, cause: str) -> None:
        with contextlib.suppress(RankError):
            self._send([(_FAILURE, cause.encode(errors="replace")[:_LARGEST_UNASKED])])

    def receive(self, may_take_long: bool = False) -> Any:
        size = self._header(None if may_take_long else self._stall_seconds)
        return json.loads(self._read(min(size, _LARGEST_MESSAGE), self._stall_seconds))

    def receive_bytes(self) -> bytearray:
        return self._read(self._header(self._stall_seconds), self._stall_seconds)

    def close_reason(self) -> str:
        """Why a link that is no longer open has closed: the peer's own report, if it sent one."""
        with contextlib.suppress(OSError, struct.error):
            unread = self._socket.recv(_HEADER.size + _LARGEST_UNASKED, socket.MSG_PEEK)
            if _HEADER.unpack_from(unread)[0] == _FAILURE:
                return str(self._failed(unread[_HEADER.size :]))
        return f"{self.peer} is lost."

    def _header(self, seconds: float | None) -> int:
        """Returns the size of the frame that follows."""
        kind, size = _HEADER.unpack(self._read(_HEADER.size, seconds))
        if kind == _FAILURE:
            raise self._failed(self._read(min(size, _LARGEST_UNASKED), self._stall_seconds))
        if size > _LARGEST_UNASKED and not self.streams:
            self._write(_HEADER.pack(_READY, 0))
        return int(size)

    def _send(self, frames: list[tuple[bytes, bytes]]) -> None:
        with self._writing:
            unsent = b""
            for kind, data in frames:
                unsent += _HEADER.pack(kind, len(data))
                if len(data) > _LARGEST_UNASKED and not self.streams:
                    self._write(unsent)
                    self._header(self._stall_seconds)
                    unsent = b""
                unsent += data
            self._write(unsent)

    def _write(self, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            try:
                unsent = unsent[self._socket.send(unsent) :]
            except BlockingIOError:
                self._wait(self._stall_seconds, to_send=True)
            except OSError as error:
                raise self._lost(error.strerror) from None

    def _read(self, size: int, seconds: float | None) -> bytearray:
        data, start = bytearray(size), time.monotonic()
        unfilled = memoryview(data)
        while unfilled:
            try:
                if not (count := self._socket.recv_into(unfilled)):
                    raise self._lost("it has closed the connection")
                unfilled = unfilled[count:]
            except BlockingIOError:
                if not self.streams and time.monotonic() < start + _SPINNING_SECONDS:
                    sockets.yield_processor()
                else:
                    self._wait(seconds, to_send=False)
            except OSError as error:
                raise self._lost(error.strerror) from None
        return data

    def _wait(self, seconds: float | None, to_send: bool) -> None:
        try:
            is_ready = sockets.wait_until_ready(self._socket, to_send, seconds)
        except ValueError:
            raise self._lost("this side has closed the connection") from None
        if not is_ready:
            raise self._lost(f"it was silent for {seconds:g} seconds")

    def _failed(self, cause: bytes | bytearray) -> RankError:
        return RankError(f"{self.peer} has failed: {cause.decode(errors='replace')}")

    def _lost(self, cause: str | None) -> RankError:
        return RankError(f"{self.peer} is lost: {cause}.")
