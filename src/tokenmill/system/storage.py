"""Where tokenmill keeps its caches, and how it writes to them."""

import contextlib
import fcntl
import logging
import math
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

logger = logging.getLogger(__name__)

_PARTIAL_SUFFIX = ".partial"
_ABANDONED_AFTER_SECONDS = 3600
_STALLED_AFTER_SECONDS = 30
_POLL_SECONDS = 0.05


def home() -> Path:
    if chosen := os.environ.get("TOKENMILL_HOME"):
        return Path(chosen).expanduser()
    return user_caches() / "tokenmill"


def data_home() -> Path:
    """Holds what the user has made, which no download brings back. It is apart from the caches."""
    if chosen := os.environ.get("TOKENMILL_DATA_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "tokenmill"


def packed_folder() -> Path:
    """Holds the packed weights. A process locks the files there that it keeps wholly mapped."""
    return home() / "packed"


def locked_bytes(path: Path) -> int:
    """The file's size if a process holds a lock on it, and otherwise 0."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return os.fstat(file.fileno()).st_size
    return 0


def user_caches() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Readers see the old file or the whole new one, whenever this process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path.parent)
    descriptor, partial = tempfile.mkstemp(suffix=_PARTIAL_SUFFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


@contextlib.contextmanager
def exclusively(lock: Path, reason: str) -> Iterator[None]:
    """Waits for the lock's holder while that keeps touching the file, and logs the `reason`.

    It only saves double work, so it goes on without a lock that is stalled or cannot be had.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o600)
            stack.callback(os.close, descriptor)
            _wait_for_lock(descriptor, reason)
        yield


def _wait_for_lock(descriptor: int, reason: str) -> None:
    seen, deadline = None, math.inf
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        if seen is None:
            logger.info("Waiting, since %s.", reason)
        if (touched := os.fstat(descriptor).st_mtime_ns) != seen:
            seen, deadline = touched, time.monotonic() + _STALLED_AFTER_SECONDS
        time.sleep(_POLL_SECONDS)


def remove_abandoned(folder: Path) -> None:
    for partial in folder.glob(f"*{_PARTIAL_SUFFIX}"):
        # Another process may finish or remove it first.
        with contextlib.suppress(FileNotFoundError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                partial.unlink()
