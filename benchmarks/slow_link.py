"""A TCP relay with the rate and the delay of an Ethernet link. It needs no queueing discipline."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator
from queue import SimpleQueue

Address = tuple[str, int]


@contextlib.contextmanager
def slow_link(near: Address, far: Address, bits_a_second: float, delay: float) -> Iterator[None]:
    """Passes the first connection at `near` on to `far`. The delay counts in each direction."""

    def connect() -> None:
        ends = [listener.accept()[0], _connect_when_open(far)]
        for source, target in (ends, ends[::-1]):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            wire = SimpleQueue()
            _start(_put_on_wire, source, wire, bits_a_second, delay)
            _start(_take_off_wire, wire, target)

    with socket.create_server(near) as listener:
        _start(connect)
        yield


def _start(function, *arguments) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _connect_when_open(address: Address) -> socket.socket:
    while True:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(address)
        time.sleep(0.1)


def _put_on_wire(
    source: socket.socket, wire: SimpleQueue, bits_a_second: float, delay: float
) -> None:
    free_at = 0.0
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            free_at = max(free_at, time.monotonic()) + 8 * len(data) / bits_a_second
            wire.put((free_at + delay, data))
    wire.put(None)


def _take_off_wire(wire: SimpleQueue, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        for arrival, data in iter(wire.get, None):
            time.sleep(max(0, arrival - time.monotonic()))
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
