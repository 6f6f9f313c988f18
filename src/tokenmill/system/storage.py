"""Where tokenmill keeps its caches, and how it writes to them."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_PARTIAL_SUFFIX = ".partial"
_ABANDONED_AFTER_SECONDS = 3600


def home() -> Path:
    if chosen := os.environ.get("TOKENMILL_HOME"):
        return Path(chosen).expanduser()
    return user_caches() / "tokenmill"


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


def remove_abandoned(folder: Path) -> None:
    for partial in folder.glob(f"*{_PARTIAL_SUFFIX}"):
        # Another process may finish or remove it first.
        with contextlib.suppress(FileNotFoundError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                partial.unlink()
