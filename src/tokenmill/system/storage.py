"""Where tokenmill keeps its caches, and how it writes to them."""

import contextlib
import errno
import logging
import math
import os
import re
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tokenmill.system import files, variables

logger = logging.getLogger(__name__)

_PARTIAL_NAME = re.compile(r"tokenmill-[0-9a-f]{8}-[0-9a-f]{16}\.partial")
_ABANDONED_AFTER_SECONDS = 3600
_STALLED_AFTER_SECONDS = 30
_POLL_SECONDS = 0.05
NO_ROOM_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def home() -> Path:
    if chosen := variables.HOME.read():
        return Path(chosen).expanduser()
    return user_caches() / "tokenmill"


def data_home() -> Path:
    """Holds what the user has made, which no download brings back. It is apart from the caches."""
    if chosen := variables.DATA_HOME.read():
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "tokenmill"


def packed_folder() -> Path:
    """Holds the packed weights. A process locks the files there that it keeps wholly mapped."""
    return home() / "packed"


def locked_bytes(path: Path) -> int:
    """The file's size if a process holds a lock on it, and otherwise 0."""
    with contextlib.suppress(OSError), open(path, "rb", opener=files.open_movable) as file:
        try:
            files.lock(file.fileno())
        except BlockingIOError:
            return os.fstat(file.fileno()).st_size
    return 0


def user_caches() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def system_caches() -> Path:
    """Where programs that follow each system's custom keep their caches, as llama.cpp does."""
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches"
    return user_caches()


@contextlib.contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """Adds `path` to the error of a write that finds no room, which Python leaves unnamed."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM_ERRORS and error.filename is None:
            error.filename = str(path)
        raise


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Readers see the old file or the whole new one, whenever this process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, mode=0o600) as partial, partial.open("wb") as file:
        yield file


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yields an empty file beside `path`, which takes its place if the block succeeds.

    The file is locked meanwhile, which tells it from those that a killed process has left.
    """
    remove_abandoned(path.parent)
    partial, descriptor = _create_locked(path.parent, mode)
    try:
        with naming_full_disk(path):
            yield partial
        files.replace(partial, path)
    finally:
        os.close(descriptor)
        partial.unlink(missing_ok=True)


def _create_locked(folder: Path, mode: int) -> tuple[Path, int]:
    while True:
        partial = folder / f"tokenmill-{host_tag()}-{os.urandom(8).hex()}.partial"
        descriptor = files.open_movable(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            files.lock(descriptor, waits=True)
        if partial.exists():  # Another process may have found it before it was locked.
            return partial, descriptor
        os.close(descriptor)


def host_tag() -> str:
    """Tells apart machines that share a folder. It is a checksum, so that names stay short."""
    return f"{zlib.crc32(os.fsencode(_host_name())):08x}"


def _host_name() -> str:
    if sys.platform == "win32":
        return os.environ.get("COMPUTERNAME", "")
    return os.uname().nodename


@contextlib.contextmanager
def exclusively(lock: Path, reason: str) -> Iterator[None]:
    """Waits for the lock's holder while that keeps touching the file, and logs the `reason`.

    It only saves double work, so it goes on without a lock that is stalled or cannot be had.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            descriptor = files.open_movable(lock, os.O_RDWR | os.O_CREAT, 0o600)
            stack.callback(os.close, descriptor)
            _wait_for_lock(descriptor, reason)
        yield


def _wait_for_lock(descriptor: int, reason: str) -> None:
    seen, deadline = None, math.inf
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            files.lock(descriptor)
            return
        if seen is None:
            logger.info("Waiting, since %s.", reason)
        if (touched := os.fstat(descriptor).st_mtime_ns) != seen:
            seen, deadline = touched, time.monotonic() + _STALLED_AFTER_SECONDS
        time.sleep(_POLL_SECONDS)


def remove_abandoned(folder: Path) -> None:
    """Removes the files of `replacing` whose writer has died. Other programs' files stay."""
    for partial in folder.glob("*.partial"):
        # The packed cache is ours alone, and earlier versions named its files otherwise.
        if _PARTIAL_NAME.fullmatch(partial.name) or folder == packed_folder():
            # Its writer may finish first, or it may be another user's.
            with (
                contextlib.suppress(OSError),
                open(partial, "r+b", opener=files.open_movable) as file,
            ):
                if _is_abandoned(partial.name, file.fileno()):
                    partial.unlink()


def _is_abandoned(name: str, descriptor: int) -> bool:
    """Another host's lock may not show on a network file system, so there the age decides too."""
    is_old = time.time() - os.fstat(descriptor).st_mtime > _ABANDONED_AFTER_SECONDS
    try:
        files.lock(descriptor)
    except BlockingIOError:
        return False
    except OSError:
        return is_old
    return is_old or name.startswith(f"tokenmill-{host_tag()}-")
