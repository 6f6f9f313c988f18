"""Gets the other ranks connected: by starting them, or by waiting for them to join."""

import functools
import json
import logging
import secrets
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from tokenmill.contracts.errors import ConfigError, ModelLoadError
from tokenmill.parallel.handshakes import Handshakes
from tokenmill.parallel.link import Link, authenticate
from tokenmill.system import variables
from tokenmill.system.processes import start_apart

logger = logging.getLogger(__name__)

SECONDS_TO_JOIN = 600
_SHORTEST_TOKEN = 16


@dataclass(frozen=True)
class Started:
    has_failed: Callable[[], bool] = lambda: False
    stop: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Joined:
    """The links to the ranks that have joined. Those of one host are neighbours."""

    links: list[Link]
    token: str
    stop: Callable[[], None] = lambda: None

    def close(self) -> None:
        for link in self.links:
            link.close()
        self.stop()


@dataclass(eq=False)
class Launcher:
    address: str
    """HOST:PORT, at which the leader listens."""
    token: str
    start: Callable[[str, str, int], Started]
    """Given the address, the token and how many ranks to start."""
    is_local: bool = False
    _joined: Joined | None = field(default=None, init=False)

    def join(self, count: int) -> Joined:
        """Connect the ranks, and keep them until `take`, as a model may be sized several times."""
        joined = self._joined
        if (
            joined is None
            or len(joined.links) != count
            or not all(link.is_open for link in joined.links)
        ):
            if joined is not None:
                self._joined = None
                joined.close()
            joined = self._joined = _connect_ranks(self, count)
        return joined

    def take(self, count: int) -> Joined:
        joined, self._joined = self.join(count), None
        return joined


def host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ConfigError(f"The address of the ranks' leader must be HOST:PORT, not {address!r}.")


def given_token() -> str:
    token = variables.RANK_TOKEN.read().strip()
    if len(token) < _SHORTEST_TOKEN:
        raise ConfigError(
            f"Set {variables.RANK_TOKEN.name} to the same secret of {_SHORTEST_TOKEN} or more "
            "characters on every host."
        )
    return token


def waiting_launcher(address: str) -> Launcher:
    host_and_port(address)
    return _waiting_launcher(address, given_token())


@functools.cache
def _waiting_launcher(address: str, token: str) -> Launcher:
    def start(address: str, token: str, count: int) -> Started:
        ranks = "1 rank" if count == 1 else f"{count} ranks"
        logger.warning("Waiting for %s to join with `tokenmill rank %s`.", ranks, address)
        return Started()

    return Launcher(address, token, start)


def invite(host: str, token: str, count: int, send_address: Callable[[str], None]) -> list[Link]:
    """Links to ranks that already run, which `send_address` tells where this one listens."""

    def start(address: str, token: str, count: int) -> Started:
        send_address(address)
        return Started()

    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    return _connect_ranks(Launcher(address, token, start), count).links


def local_launcher(module: str) -> Launcher:
    """`module` is run with the address and the token on its standard input."""

    def start(address: str, token: str, count: int) -> Started:
        processes = []
        for _ in range(count):
            process = start_apart(module)
            assert process.stdin is not None
            with process.stdin:
                process.stdin.write(json.dumps([address, token]).encode())
            processes.append(process)
        return Started(
            lambda: any(one.poll() is not None for one in processes), lambda: _end(processes)
        )

    return Launcher("127.0.0.1:0", secrets.token_hex(32), start, is_local=True)


def _end(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        process.kill()
        process.wait()


def _connect_ranks(launcher: Launcher, count: int) -> Joined:
    host, port = host_and_port(launcher.address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen for ranks on {launcher.address}: {error.strerror}."
        ) from None
    links: list[Link] = []
    with listener, Handshakes(listener, launcher.token) as handshakes:
        address = f"{launcher.address.rpartition(':')[0]}:{listener.getsockname()[1]}"
        started = launcher.start(address, launcher.token, count)
        deadline = time.monotonic() + SECONDS_TO_JOIN
        try:
            while len(links) < count:
                if started.has_failed() or time.monotonic() > deadline:
                    raise ModelLoadError(f"Only {len(links)} of {count} other ranks have joined.")
                if (connection := handshakes.next_rank()) is not None:
                    links.append(Link(connection, "A rank"))
        except BaseException:
            for link in links:
                link.close()
            started.stop()
            raise
    links.sort(key=lambda link: (not link.is_local, link.peer_host))
    for rank, link in enumerate(links, 1):
        link.peer = f"Rank {rank}"
    return Joined(links, launcher.token, started.stop)


def connect_to_rank(address: str, token: str, peer: str) -> Link:
    """Connects to a rank that has called `invite`."""
    try:
        connection = socket.create_connection(host_and_port(address), timeout=10)
    except OSError as error:
        raise ModelLoadError(
            f"{peer} cannot be reached at {address}: {error.strerror or error}. "
            "Every rank must be able to connect to every other."
        ) from None
    if not authenticate(connection, token, is_leader=False):
        connection.close()
        raise ModelLoadError(f"{peer} does not answer at {address}.")
    return Link(connection, peer)


def connect_to_leader(address: str, token: str, seconds: float) -> Link:
    deadline = time.monotonic() + seconds
    while True:
        try:
            connection = socket.create_connection(host_and_port(address), timeout=10)
            break
        except (ConnectionRefusedError, TimeoutError):  # It may still be downloading the model.
            if time.monotonic() > deadline:
                raise ConfigError(f"No leader has answered at {address}.") from None
            time.sleep(0.2)
        except OSError as error:
            raise ConfigError(
                f"The leader cannot be reached at {address}: {error.strerror or error}."
            ) from None
    if not authenticate(connection, token, is_leader=False):
        connection.close()
        raise ConfigError(
            f"The program at {address} has another {variables.RANK_TOKEN.name}, "
            "or is not a tokenmill leader."
        )
    return Link(connection, "The leader")
