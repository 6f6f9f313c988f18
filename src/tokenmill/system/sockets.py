"""Socket options, waits and the event loop, where the systems differ."""

import asyncio
import contextlib
import os
import select
import socket
import struct
import sys
import time
from collections.abc import Coroutine
from typing import Any

_IDLE = "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE"
_SILENCE_OPTIONS = {_IDLE: 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 6000}


def run_event_loop(main: Coroutine[Any, Any, None]) -> None:
    """As `asyncio.run`, on a loop that has `add_reader`, which the default one of Windows lacks."""
    if sys.platform != "win32":
        asyncio.run(main)
    elif sys.version_info >= (3, 12):
        asyncio.run(main, loop_factory=asyncio.SelectorEventLoop)
    else:
        asyncio.set_event_loop_policy(asyncio.WindowsSelectorEventLoopPolicy())
        asyncio.run(main)


def prepare_to_bind(listener: socket.socket, is_shared: bool = False) -> None:
    """Lets it take a port that has just been closed, but none that another socket listens on."""
    if sys.platform == "win32":  # There SO_REUSEADDR would allow both.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
    else:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if is_shared:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)


def reset_on_close(connection: socket.socket) -> None:
    linger = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


def notice_silent_peer(connection: socket.socket) -> None:
    """The system then gives up on a silent host within about six seconds."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _SILENCE_OPTIONS.items():
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has them all.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def is_connected(connection: socket.socket) -> bool:
    """For a non-blocking socket. Only on Linux does unread data not hide a hang-up."""
    with contextlib.suppress(OSError, ValueError):  # The latter if this side has closed it.
        if sys.platform == "linux":
            hang_up = select.poll()
            hang_up.register(connection, select.POLLRDHUP)
            if hang_up.poll(0):
                return False
        try:
            return bool(connection.recv(1, socket.MSG_PEEK))
        except BlockingIOError:
            return True
    return False


def wait_until_ready(connection: socket.socket, to_send: bool, seconds: float | None) -> bool:
    """False if the time has run out. Raises ValueError if this side has closed the socket."""
    if sys.platform == "win32":
        readers, writers = ([], [connection]) if to_send else ([connection], [])
        try:
            return any(select.select(readers, writers, [connection], seconds))
        except OSError as error:
            raise ValueError("the socket is closed") from error
    else:
        waiting = select.poll()  # `select` takes no descriptor above 1023.
        waiting.register(connection, select.POLLOUT if to_send else select.POLLIN)
        return bool(waiting.poll(None if seconds is None else 1000 * seconds))


def yield_processor() -> None:
    if sys.platform == "win32":
        time.sleep(0)
    else:
        os.sched_yield()
