"""The TCP connection of one transfer. It carries JSON and raw bytes, each with a checksum."""

import asyncio
import contextlib
import hmac
import json
import secrets
import socket
import struct
from collections.abc import Awaitable, Iterator
from typing import Any, TypeVar

import numpy as np
import xxhash

from tokenmill.contracts.errors import TokenmillError, TransferError

Result = TypeVar("Result")

SILENT_SECONDS = 10.0
"""A peer that neither sends nor takes a byte for this long counts as lost."""
HEARTBEAT_SECONDS = 1.0

# A frame's kind, its size, and the XXH3 of its bytes.
_HEADER = struct.Struct("<cQQ")
_MESSAGE, _BYTES, _FAILURE, _HEARTBEAT = b"M", b"B", b"F", b"H"
_LARGEST_FRAME = 1 << 31
_BYTES_A_WRITE = 1 << 20
_NONCE_BYTES = 32


class Connection:
    """Every fault of the network or the peer is raised as a TransferError."""

    def __init__(self, connected: socket.socket, peer: str) -> None:
        """`peer` begins the sentences of errors."""
        self._socket = connected
        self._peer = peer
        self._loop = asyncio.get_running_loop()
        self._is_between_frames = False
        connected.setblocking(False)

    @classmethod
    async def to_decoder(cls, host: str, port: int) -> "Connection":
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self = cls(socket.socket(family), f"The decoder at {host} port {port}")
        try:
            await self._in_time(self._loop.sock_connect(self._socket, (host, port)))
        except BaseException:
            self._socket.close()
            raise
        return self

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Close it at the end, and tell the peer the cause of an error if that needs no wait."""
        try:
            yield
        except TokenmillError as error:
            if self._is_between_frames:
                cause = str(error).encode(errors="replace")
                with contextlib.suppress(OSError):
                    self._socket.send(_header(_FAILURE, cause) + cause)
            raise
        finally:
            self._socket.close()

    async def authenticate(self, secret: str, is_decoder: bool) -> None:
        """Each side signs the other's nonce, so the secret is never sent."""
        with contextlib.suppress(OSError):  # The peer may have left, which the next write shows.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ours = secrets.token_bytes(_NONCE_BYTES)
        await self._write(ours)
        theirs = bytes(await self._read(_NONCE_BYTES))
        roles = (b"decoder", b"prefill") if is_decoder else (b"prefill", b"decoder")
        await self._write(hmac.digest(secret.encode(), roles[0] + ours + theirs, "sha256"))
        expected = hmac.digest(secret.encode(), roles[1] + theirs + ours, "sha256")
        if not hmac.compare_digest(await self._read(len(expected)), expected):
            raise TransferError(f"{self._peer} has another transfer secret.")
        self._is_between_frames = True

    async def send(self, message: object) -> None:
        await self._send(_MESSAGE, json.dumps(message).encode())

    async def send_bytes(self, data: memoryview) -> None:
        await self._send(_BYTES, data.cast("B"))

    async def send_heartbeat(self) -> None:
        await self._send(_HEARTBEAT, b"")

    async def receive(self) -> Any:
        return json.loads(bytes(await self._receive(_MESSAGE)))

    async def receive_bytes(self) -> memoryview:
        return await self._receive(_BYTES)

    async def _send(self, kind: bytes, data: bytes | memoryview) -> None:
        self._is_between_frames = False
        await self._write(_header(kind, data))
        await self._write(data)
        self._is_between_frames = True

    async def _receive(self, wanted: bytes) -> memoryview:
        kind = _HEARTBEAT
        while kind == _HEARTBEAT:
            kind, size, checksum = _HEADER.unpack(await self._read(_HEADER.size))
        if kind not in (wanted, _FAILURE) or size > _LARGEST_FRAME:
            raise TransferError(f"{self._peer} does not follow the transfer protocol.")
        data = await self._read(size)
        if xxhash.xxh3_64_intdigest(data) != checksum:
            raise TransferError(f"{self._peer} sent bytes that were damaged on the way.")
        if kind == _FAILURE:
            raise TransferError(bytes(data).decode(errors="replace"))
        return data

    async def _write(self, data: bytes | memoryview) -> None:
        for start in range(0, len(data), _BYTES_A_WRITE):
            piece = data[start : start + _BYTES_A_WRITE]
            await self._in_time(self._loop.sock_sendall(self._socket, piece))

    async def _read(self, size: int) -> memoryview:
        data = unfilled = np.empty(size, np.uint8).data  # A bytearray is zeroed under the GIL.
        while unfilled:
            count = await self._in_time(self._loop.sock_recv_into(self._socket, unfilled))
            if count == 0:
                raise TransferError(f"{self._peer} has closed the connection.")
            unfilled = unfilled[count:]
        return data

    async def _in_time(self, operation: Awaitable[Result]) -> Result:
        """As a task, even an operation that need not wait lets the streams' writers run first."""
        task = asyncio.ensure_future(operation)
        try:
            await asyncio.wait([task], timeout=SILENT_SECONDS)
            if task.done():
                return task.result()
        except OSError as error:
            raise TransferError(f"{self._peer} is lost: {error.strerror}.") from None
        finally:
            if task.cancel():  # The event loop must let go of the socket before that is closed.
                await asyncio.gather(task, return_exceptions=True)
        raise TransferError(f"{self._peer} was silent for {SILENT_SECONDS:g} seconds.")


def _header(kind: bytes, data: bytes | memoryview) -> bytes:
    return _HEADER.pack(kind, len(data), xxhash.xxh3_64_intdigest(data))
