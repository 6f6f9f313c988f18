"""The connection between the leader and one other rank. It carries JSON and plain arrays."""

import contextlib
import hmac
import json
import mmap
import os
import secrets
import select
import socket
import struct
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.contracts.errors import EngineDeadError
from tokenmill.contracts.patience import stall_seconds

SHARED_BYTES = 64 << 20
"""For each direction. Larger arrays go through the socket."""

_HEADER = struct.Struct("<cQ")
_MESSAGE, _BYTES, _SHARED, _FAILURE, _READY = b"M", b"B", b"S", b"F", b"R"
# More waits until the reader is ready. Left unread, it would make a busy rank look lost.
_LARGEST_UNASKED = 1 << 15
_LARGEST_MESSAGE = 1 << 24
_SECRET_BYTES = 32
_SECONDS_TO_PROVE = 5
# Waking a sleeping process takes longer than most waits between two layers.
_SPINNING_SECONDS = 0.002
# With these, the system gives up on a silent host within about six seconds.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 4}
_TCP_OPTIONS |= {"TCP_USER_TIMEOUT": 6000}


class RankError(EngineDeadError):
    """Another rank has failed, or is gone."""


def prove(connection: socket.socket, token: str, is_leader: bool) -> bool:
    """Whether the other side has the token too, which is itself never sent."""

    def proof(as_leader: bool, own: bytes, other: bytes) -> bytes:
        return hmac.digest(token.encode(), bytes([as_leader]) + own + other, "sha256")

    def swap(data: bytes) -> bytes:
        connection.sendall(data)
        received = b""
        while len(received) < len(data) and (piece := connection.recv(len(data) - len(received))):
            received += piece
        return received

    # The leader hears one at a time, so a rank may have to wait for others.
    connection.settimeout(_SECONDS_TO_PROVE if is_leader else stall_seconds())
    try:
        theirs = swap(ours := secrets.token_bytes(_SECRET_BYTES))
        given = swap(proof(is_leader, ours, theirs))
    except OSError:
        return False
    return hmac.compare_digest(given, proof(not is_leader, theirs, ours))


class Link:
    """One thread uses it, but for `is_open`."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        self.peer = peer
        self.own_host: str = connection.getsockname()[0]
        self.is_local = connection.getpeername()[0] == self.own_host
        self._socket = connection
        self._patience = stall_seconds()
        self._outbox: NDArray[np.uint8] = np.zeros(0, np.uint8)
        self._inbox = self._outbox
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def share_memory(self, path: str, is_leader: bool) -> None:
        """From now on the socket only says when an array is there, which also orders the writes."""
        with open(path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), 2 * SHARED_BYTES)
        halves = np.frombuffer(memory, np.uint8).reshape(2, -1)
        self._outbox, self._inbox = halves[::-1] if is_leader else halves

    @property
    def is_open(self) -> bool:
        """Where the system tells of a hang-up, unread data does not hide it."""
        hang_up = select.poll()
        try:
            hang_up.register(self._socket, getattr(select, "POLLRDHUP", 0))
            if hang_up.poll(0):
                return False
            return bool(self._socket.recv(1, socket.MSG_PEEK))
        except BlockingIOError:
            return True
        except (OSError, ValueError):  # The latter if this side has closed it.
            return False

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def send(self, message: object) -> None:
        self._send(_MESSAGE, json.dumps(message).encode())

    def send_failure(self, cause: str) -> None:
        with contextlib.suppress(RankError):
            self._send(_FAILURE, cause.encode(errors="replace")[:_LARGEST_UNASKED])

    def send_array(self, array: NDArray[Any], may_share: bool = False) -> None:
        """With `may_share`, the other side must have answered the last shared array."""
        if may_share and 0 < array.nbytes <= len(self._outbox):
            self._outbox[: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
            self._write(_HEADER.pack(_SHARED, array.nbytes))
        else:
            self._send(_BYTES, array.tobytes())

    def receive(self, may_take_long: bool = False) -> Any:
        _, size = self._header(None if may_take_long else self._patience)
        return json.loads(bytes(self._read(min(size, _LARGEST_MESSAGE), self._patience)))

    def receive_array(self, dtype: Any) -> NDArray[Any]:
        """Flat, and valid until this side next sends."""
        kind, size = self._header(self._patience)
        if kind == _SHARED:
            return np.frombuffer(self._inbox[:size].data, dtype)
        return np.frombuffer(self._read(size, self._patience), dtype)

    def _header(self, seconds: float | None) -> tuple[bytes, int]:
        kind, size = _HEADER.unpack(self._read(_HEADER.size, seconds))
        if kind != _SHARED and size > _LARGEST_UNASKED:
            self._write(_HEADER.pack(_READY, 0))
        if kind == _FAILURE:
            cause = self._read(min(size, _LARGEST_MESSAGE), self._patience).decode(errors="replace")
            raise RankError(f"{self.peer} has failed: {cause}")
        return kind, size

    def _send(self, kind: bytes, data: bytes) -> None:
        header = _HEADER.pack(kind, len(data))
        if len(data) <= _LARGEST_UNASKED:
            self._write(header + data)
            return
        self._write(header)
        self._header(self._patience)
        self._write(data)

    def _write(self, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent:
            try:
                unsent = unsent[self._socket.send(unsent) :]
            except BlockingIOError:
                self._wait(select.POLLOUT, self._patience)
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
                if time.monotonic() < start + _SPINNING_SECONDS:
                    os.sched_yield()
                else:
                    self._wait(select.POLLIN, seconds)
            except OSError as error:
                raise self._lost(error.strerror) from None
        return data

    def _wait(self, event: int, seconds: float | None) -> None:
        waiting = select.poll()
        waiting.register(self._socket, event)
        if not waiting.poll(None if seconds is None else 1000 * seconds):
            raise self._lost(f"it was silent for {seconds:g} seconds")

    def _lost(self, cause: str | None) -> RankError:
        return RankError(f"{self.peer} is lost: {cause}.")
