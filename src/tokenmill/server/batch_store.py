"""Files and jobs on the disk, in one folder for each API key.

    KEY/files/ID.json, KEY/files/ID.data   a file's record and its content
    KEY/jobs/ID.json                       a job's record
    KEY/work/ID/                           an unfinished job's `input`, `results` and `cancel` mark

Several servers may share the folders. Only the one that has locked a job's work folder writes to
the job, and every route answers from the disk. All methods block.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeVar

from pydantic import ValidationError

from tokenmill.config.option import read_size
from tokenmill.server.batch_records import FileObject, Record, StoredFile, StoredJob, now
from tokenmill.server.errors import ApiError
from tokenmill.server.settings import ADMIN_KEY_NAME, ServerSettings
from tokenmill.system.files import read_replaceable
from tokenmill.system.progress import readable_size
from tokenmill.system.storage import data_home, remove_abandoned, write_atomically

logger = logging.getLogger(__name__)

SomeRecord = TypeVar("SomeRecord", bound=Record)

KEPT_SECONDS = 30 * 86400
MOST_FILES = 10_000
MOST_UNFINISHED_JOBS = 100
_MOST_JOBS = 1000
_SMALLEST_FILE_BYTES = 4096
_ORPHANED_AFTER_SECONDS = 3600
_ID = re.compile(r"(file-|batch_)[0-9a-f]{32}")


class Account:
    """One key's files and jobs, which together take at most `limit` bytes."""

    def __init__(self, folder: Path, limit: int = 0, key_name: str | None = None) -> None:
        self.folder = folder
        self.limit = limit
        self.key_name = key_name
        self._used = 0

    def measure(self) -> None:
        """Count what is on the disk. Whoever is about to write calls this, and then `charge`."""
        used = 0
        for folder, _, names in os.walk(self.folder):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    used += max(os.stat(Path(folder, name)).st_size, _SMALLEST_FILE_BYTES)
        self._used = used

    def charge(self, size: int) -> None:
        if self._used + size > self.limit:
            self.remove_expired()
            self.measure()
        if self._used + size > self.limit:
            message = (
                f"This key's files and jobs would take more than {readable_size(self.limit)}. "
                "Delete some files, or start the server with a larger --batch-storage."
            )
            raise ApiError(400, message, code="storage_full")
        self._used += size

    def file_ids(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("files/*.json"))

    def content_of(self, file_id: str) -> Path:
        return self.folder / "files" / f"{file_id}.data"

    def file(self, file_id: str) -> StoredFile | None:
        stored = self._read(StoredFile, "files", file_id)
        return stored if stored is not None and now() < stored.file.expires_at else None

    @contextlib.contextmanager
    def writing_content(self, file_id: str) -> Iterator[IO[bytes]]:
        """The file exists once `save_file` has followed."""
        with self._writing(self.content_of(file_id)) as content:
            yield content

    def save_file(self, owner: str, file: FileObject) -> None:
        self._write("files", file.id, StoredFile(owner=owner, file=file))

    def remove_file(self, file_id: str) -> None:
        self._record_path("files", file_id).unlink(missing_ok=True)
        self.content_of(file_id).unlink(missing_ok=True)

    def job_ids(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("jobs/*.json"))

    def unfinished_ids(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("work/*"))

    def job(self, job_id: str) -> StoredJob | None:
        return self._read(StoredJob, "jobs", job_id)

    def work_folder(self, job_id: str) -> Path:
        return self.folder / "work" / job_id

    def add_job(self, job: StoredJob) -> None:
        """The job gets a copy of its input, so the file may be deleted or expire meanwhile."""
        if len(self.unfinished_ids()) >= MOST_UNFINISHED_JOBS:
            message = f"This key has {MOST_UNFINISHED_JOBS} unfinished jobs, which is the limit."
            raise ApiError(429, message, code="too_many_jobs")
        work = self.work_folder(job.batch.id)
        with self.content_of(job.batch.input_file_id).open("rb") as source:
            self.measure()
            self.charge(os.fstat(source.fileno()).st_size + _SMALLEST_FILE_BYTES)
            try:
                with self._writing(work / "input") as copy:
                    shutil.copyfileobj(source, copy)
                self.save_job(job)
            except OSError:
                self.remove_work(job.batch.id)
                raise

    def save_job(self, job: StoredJob) -> None:
        self._write("jobs", job.batch.id, job)

    def cancel(self, job_id: str) -> None:
        with contextlib.suppress(FileNotFoundError, FileExistsError):  # It has ended, or will.
            (self.work_folder(job_id) / "cancel").touch(exist_ok=False)

    def cancelled_at(self, job_id: str) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return int((self.work_folder(job_id) / "cancel").stat().st_mtime)
        return None

    def remove_work(self, job_id: str) -> None:
        shutil.rmtree(self.work_folder(job_id), ignore_errors=True)

    def remove_expired(self) -> None:
        """Removes expired files, old records of ended jobs, and what a killed server has left."""
        for content in self.folder.glob("files/*.data"):
            stored = self._read(StoredFile, "files", content.stem)
            is_expired = stored is not None and stored.file.expires_at <= now()
            if is_expired or _is_orphan(content, self._record_path("files", content.stem)):
                self.remove_file(content.stem)
        unfinished = self.unfinished_ids()
        for job_id in unfinished:
            if _is_orphan(self.work_folder(job_id), self._record_path("jobs", job_id)):
                self.remove_work(job_id)
        for newer, job_id in enumerate(reversed(self.job_ids())):
            path = self._record_path("jobs", job_id)
            is_old = newer >= _MOST_JOBS or _age(path) > KEPT_SECONDS
            if is_old and job_id not in unfinished and self.job(job_id) is not None:
                path.unlink(missing_ok=True)
        for kind in ("files", "jobs"):
            remove_abandoned(self.folder / kind)

    def _record_path(self, kind: str, record_id: str) -> Path:
        return self.folder / kind / f"{record_id}.json"

    def _read(self, record: type[SomeRecord], kind: str, record_id: str) -> SomeRecord | None:
        """A damaged record, or one of a later version, counts as missing and is left as it is."""
        if not _ID.fullmatch(record_id):
            return None
        path = self._record_path(kind, record_id)
        try:
            return record.model_validate_json(read_replaceable(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValidationError:
            _warn_once(path)
            return None

    def _write(self, kind: str, record_id: str, record: Record) -> None:
        with self._writing(self._record_path(kind, record_id)) as file:
            file.write(record.model_dump_json().encode())

    @contextlib.contextmanager
    def _writing(self, path: Path) -> Iterator[IO[bytes]]:
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with write_atomically(path) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())


class BatchStore:
    def __init__(self, settings: Callable[[], ServerSettings]) -> None:
        """A cluster's settings change while it runs."""
        self._settings = settings
        self._accounts: dict[Path, Account] = {}
        self.changed = asyncio.Event()
        """Set when a job has been added, cancelled or ended."""

    @property
    def root(self) -> Path:
        chosen = self._settings().batch_dir
        return data_home() / "batch" / "server" if chosen is None else Path(chosen).expanduser()

    def accounts(self) -> dict[str | None, Account]:
        """By the name of their key, the accounts of the callers that the server now accepts."""
        settings = self._settings()
        keys: dict[str | None, str] = {} if settings.named_keys else {None: ""}
        keys.update(settings.named_keys.items())
        if settings.admin_key is not None:
            keys[ADMIN_KEY_NAME] = settings.admin_key
        accounts = {}
        for name, key in keys.items():
            folder = self.root / hashlib.sha256(key.encode()).hexdigest()[:32]
            account = accounts[name] = self._accounts.setdefault(folder, Account(folder))
            account.key_name, account.limit = name, read_size(settings.batch_storage) or 0
        return accounts

    def remove_expired(self) -> None:
        """Also of keys that are no longer accepted."""
        for folder in self.root.glob("[0-9a-f]" * 32):
            Account(folder).remove_expired()


_unreadable: set[Path] = set()


def _warn_once(path: Path) -> None:
    if path not in _unreadable:
        _unreadable.add(path)
        logger.warning("%s is damaged or from a later release, and is left as it is.", path)


def _age(path: Path) -> float:
    with contextlib.suppress(FileNotFoundError):
        return time.time() - path.stat().st_mtime
    return 0


def _is_orphan(path: Path, record: Path) -> bool:
    return not record.exists() and _age(path) > _ORPHANED_AFTER_SECONDS
