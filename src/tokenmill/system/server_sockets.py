"""The Unix sockets by which a user's commands find that user's servers.

Anyone may listen on a port, but only its owner can enter the folder of these sockets. So a command
knows that the server is its user's, and the server knows the same of the command.
"""

import contextlib
import logging
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tokenmill.system.storage import home, host_tag

logger = logging.getLogger(__name__)

_LONGEST_ADDRESS_BYTES = 103  # On macOS. Linux takes 107.


def socket_paths() -> list[Path]:
    """The newest first. A server that was killed leaves its socket, which refuses connections."""
    try:
        _require_private(_folder())
    except FileNotFoundError:
        return []
    except OSError as error:
        logger.warning("No running server is used: %s", error)
        return []
    return sorted(_folder().glob(f"{host_tag()}-*"), reverse=True)


@contextlib.contextmanager
def published_socket() -> Iterator[socket.socket | None]:
    """A listening socket for a server, or None after a warning if there can be none."""
    path = _folder() / f"{host_tag()}-{time.time_ns():x}"
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            _listen(listener, path)
        except OSError as error:
            logger.warning("`run`, `chat` and `ps` will not find this server: %s", error)
            yield None
            return
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def connect(client: socket.socket, path: Path) -> None:
    with _address_of(path) as address:
        client.connect(address)


@contextlib.contextmanager
def _address_of(path: Path) -> Iterator[str]:
    """A socket's address must be short, so a long path is reached through a symbolic link."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS_BYTES:
        yield str(path)
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as private:
        link = Path(private, "servers")
        link.symlink_to(path.parent)
        yield str(link / path.name)


def _listen(listener: socket.socket, path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(path.parent)
    for other in socket_paths():
        _remove_if_abandoned(other)
    # Until it listens, it has another name, or another server would take it for abandoned.
    unready = path.with_name(f".{path.name}")
    with _address_of(unready) as address:
        listener.bind(address)
    listener.listen()
    unready.rename(path)


def _remove_if_abandoned(path: Path) -> None:
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.setblocking(False)
        try:
            connect(probe, path)
        except ConnectionRefusedError:
            path.unlink()


def _require_private(folder: Path) -> None:
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} must be yours alone, with the mode 700.")


def _folder() -> Path:
    return home().absolute() / "servers"
