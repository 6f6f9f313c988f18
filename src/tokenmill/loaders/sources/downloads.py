"""The folder of models from git and object stores, and the lock that every download takes."""

import contextlib
import hashlib
import json
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenmill.loaders.sources.policy import Policy, download_policy, refuse_under
from tokenmill.system.storage import home

logger = logging.getLogger(__name__)

VERSION = 1
RESUMABLE_SECONDS = 7 * 24 * 3600
"""How long an unfinished download is kept after its last byte."""
_RECORD = "source.json"
_PARTIAL = ".partial"
_OWN_NAME = re.compile(r".*-[0-9a-f]{16}(\.partial)?")


@dataclass(frozen=True)
class Download:
    source: str
    folder: Path
    model: Path


def without_secrets(text: str) -> str:
    """The text with the user, the password and the query removed from each URL."""
    without_users = re.sub(r"://[^/\s]*@", "://", text)
    return re.sub(r"://\S*", lambda url: url[0].partition("?")[0], without_users)


@contextlib.contextmanager
def download_lock(key: str, source: str) -> Iterator[None]:
    """A lock between processes on one download. The system releases it if its holder dies."""
    from filelock import FileLock, Timeout

    path = _lock_path(key)
    with contextlib.ExitStack() as held:
        # If the home is read-only, only hub downloads work, and the hub's client has its own locks.
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(FileLock(path, timeout=0))
            except Timeout:
                logger.warning("Waiting for another process, which is downloading %s.", source)
                held.enter_context(FileLock(path))
        yield


def _lock_path(key: str) -> Path:
    return home() / "locks" / hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32]


def downloaded(url: str, tag: str | None, download: Callable[[Path], Path]) -> Path:
    """`download` fills an empty folder and returns the model's path in it."""
    source = without_secrets(url) + (f":{tag}" if tag else "")
    digest = hashlib.sha256(repr((url, tag)).encode()).hexdigest()[:16]
    label = re.sub(r"[^\w.-]+", "-", source.rstrip("/").rpartition("/")[2])[:60]
    folder = home().absolute() / "downloads" / f"{label}-{digest}"
    reuses = download_policy() is not Policy.REDO
    if reuses and (found := _read_record(folder)):
        return found.model
    refuse_under(Policy.READONLY, source)
    _remove_abandoned()
    with download_lock(folder.name, source):
        if reuses and (found := _read_record(folder)):
            return found.model
        partial = folder.with_name(folder.name + _PARTIAL)
        shutil.rmtree(partial / "files", ignore_errors=True)
        try:
            partial.mkdir(0o700, parents=True, exist_ok=True)  # The source may be private.
            (partial / "files").mkdir()
            model = download(partial / "files").relative_to(partial)
            shutil.rmtree(pieces_beside(partial / "files"), ignore_errors=True)
            record = {"version": VERSION, "source": source, "model": model.as_posix()}
            (partial / _RECORD).write_text(json.dumps(record), "utf-8")
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)
        finally:
            shutil.rmtree(
                partial / "files" if _can_resume(partial) else partial, ignore_errors=True
            )
    return folder / model


def pieces_beside(files: Path) -> Path:
    """The folder in which a download into `files` keeps partial files, so that it can resume."""
    return files.with_name("pieces")


def _remove_abandoned() -> None:
    """Removes the unfinished downloads that no process works on, unless they may still go on."""
    from filelock import FileLock

    for partial in (home() / "downloads").glob(f"*{_PARTIAL}"):
        lock = FileLock(_lock_path(partial.name.removesuffix(_PARTIAL)), timeout=0)
        with contextlib.suppress(OSError), lock:  # The lock's Timeout is an OSError too.
            if _OWN_NAME.fullmatch(partial.name) and not _can_resume(partial):
                shutil.rmtree(partial)


def _can_resume(partial: Path) -> bool:
    pieces = pieces_beside(partial / "files").glob("*")
    return any(time.time() - piece.stat().st_mtime < RESUMABLE_SECONDS for piece in pieces)


def list_downloads() -> list[Download]:
    folders = sorted((home() / "downloads").glob("*"))
    return [found for folder in folders if (found := _read_record(folder))]


def remove_downloads(whole_ones_too: bool) -> Iterator[Path]:
    """Removes downloads that cannot go on, or else all. Yields each folder just before."""
    for folder in sorted((home() / "downloads").glob("*")):
        if not (_OWN_NAME.fullmatch(folder.name) and folder.is_dir()):
            continue  # The home may be a folder that other things share.
        with download_lock(folder.name.removesuffix(_PARTIAL), folder.name):
            is_useless = _read_record(folder) is None and not _can_resume(folder)
            if folder.exists() and (whole_ones_too or is_useless):
                yield folder
                shutil.rmtree(folder)


def _read_record(folder: Path) -> Download | None:
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        found = Download(record["source"], folder, folder / record["model"])
        is_whole = record["version"] == VERSION and not folder.name.endswith(_PARTIAL)
        return found if is_whole and found.model.exists() else None
    except (OSError, ValueError, LookupError, TypeError):
        return None
