"""How a user's commands find that user's servers.

Anyone may listen on a port, but only its owner can enter the folder in which a server announces
itself. So a command knows that the server is its user's, and the server knows the same of the
command. The announcement is a Unix socket. Python has none on Windows, so there it is a file that
holds a loopback port and a secret.
"""

import contextlib
import errno
import json
import logging
import os
import socket
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenmill.system import files
from tokenmill.system.storage import home, host_tag, system_caches

logger = logging.getLogger(__name__)

SECRET_HEADER = "x-tokenmill-owner"
_LONGEST_ADDRESS_BYTES = 103  # On macOS. Linux takes 107.
_AF_UNIX: int = getattr(socket, "AF_UNIX", -1)


@dataclass(frozen=True)
class OwnerSocket:
    socket: socket.socket
    secret: str | None = None
    """What each request carries in SECRET_HEADER, where anyone could connect."""


def socket_paths() -> list[Path]:
    """The newest first. A server that was killed leaves its own, which refuses connections."""
    try:
        _require_private(_folder())
    except FileNotFoundError:
        return []
    except OSError as error:
        logger.warning("No running server is used: %s", error)
        return []
    return sorted(_folder().glob(f"{host_tag()}-*"), reverse=True)


@contextlib.contextmanager
def published_socket() -> Iterator[OwnerSocket | None]:
    """A listening socket for a server, or None after a warning if there can be none."""
    path = _folder() / f"{host_tag()}-{time.time_ns():x}"
    with contextlib.ExitStack() as stack:
        try:
            listener = _publish(path, stack)
        except OSError as error:
            logger.warning("`run`, `chat` and `ps` will not find this server: %s", error)
            listener = None
        yield listener


def connect(path: Path, timeout: float | None) -> OwnerSocket:
    """Raises ConnectionRefusedError if the server has ended."""
    return (_Loopback if _uses_loopback() else _Unix).connect(path, timeout)


def _uses_loopback() -> bool:
    return sys.platform == "win32"


def _publish(path: Path, stack: contextlib.ExitStack) -> OwnerSocket:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(path.parent)
    for other in socket_paths():
        _remove_if_abandoned(other)
    # Until it listens, it has another name, or another server would take it for abandoned.
    unready = path.with_name(f".{path.name}")
    listener = (_Loopback if _uses_loopback() else _Unix).listen(unready, stack)
    files.replace(unready, path)
    stack.callback(path.unlink, missing_ok=True)
    return listener


def _remove_if_abandoned(path: Path) -> None:
    with contextlib.suppress(OSError):
        try:
            connect(path, timeout=0).socket.close()
        except ConnectionRefusedError:
            path.unlink()


def _connected(family: int, address: str | tuple[str, int], timeout: float | None) -> socket.socket:
    client = socket.socket(family)
    try:
        client.settimeout(timeout)
        client.connect(address)
    except BaseException:
        client.close()
        raise
    return client


class _Unix:
    @staticmethod
    def listen(path: Path, stack: contextlib.ExitStack) -> OwnerSocket:
        listener = stack.enter_context(socket.socket(_AF_UNIX))
        with _short_address(path) as address:
            listener.bind(address)
        listener.listen()
        return OwnerSocket(listener)

    @staticmethod
    def connect(path: Path, timeout: float | None) -> OwnerSocket:
        with _short_address(path) as address:
            return OwnerSocket(_connected(_AF_UNIX, address, timeout))


class _Loopback:
    """The server locks its file. Without that lock, the port may be another program's by now."""

    @staticmethod
    def listen(path: Path, stack: contextlib.ExitStack) -> OwnerSocket:
        from tokenmill.system.sockets import prepare_to_bind  # A command does without asyncio.

        listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        stack.enter_context(listener)
        prepare_to_bind(listener)
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        secret = os.urandom(32).hex()
        file = stack.enter_context(open(path, "xb", 0, opener=files.open_movable))  # noqa: SIM115
        files.lock(file.fileno())
        file.write(json.dumps([listener.getsockname()[1], secret]).encode())
        # A server closes its listener before it has ended. The duplicate keeps the port its own.
        stack.callback(listener.dup().close)
        stack.callback(file.close)
        return OwnerSocket(listener, secret)

    @staticmethod
    def connect(path: Path, timeout: float | None) -> OwnerSocket:
        with open(path, "rb", opener=files.open_movable) as file:
            try:
                files.lock(file.fileno(), is_shared=True)
            except BlockingIOError:
                port, secret = json.load(file)
                return OwnerSocket(_connected(socket.AF_INET, ("127.0.0.1", port), timeout), secret)
        raise ConnectionRefusedError(errno.ECONNREFUSED, "The server has ended")


@contextlib.contextmanager
def _short_address(path: Path) -> Iterator[str]:
    """A socket's address must be short, so a long path is reached through a symbolic link."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS_BYTES:
        yield str(path)
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as private:
        link = Path(private, "servers")
        link.symlink_to(path.parent)
        yield str(link / path.name)


def _require_private(folder: Path) -> None:
    status = folder.stat()
    if sys.platform != "win32" and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
        raise PermissionError(f"{folder} must be yours alone, with the mode 700.")


def _folder() -> Path:
    if sys.platform == "win32":  # A user's profile is private there, and other folders seldom are.
        of_home = zlib.crc32(os.fsencode(os.path.normcase(home().absolute())))
        return system_caches() / "tokenmill" / "servers" / f"{of_home:08x}"
    return home().absolute() / "servers"
