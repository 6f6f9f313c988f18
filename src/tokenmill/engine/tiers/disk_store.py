"""Entries as files. They are replaced in one move, so processes share a folder without locks."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

from tokenmill.contracts.errors import ConfigError
from tokenmill.system import files
from tokenmill.system.storage import remove_abandoned, write_atomically

# Other processes write too, so the folder is measured again after this share of its capacity.
_SHARE_BETWEEN_SWEEPS = 0.05


class DiskStore:
    def __init__(self, folder: Path, capacity: int) -> None:
        self.name = str(folder)
        self._folder = folder / f"pages-{files.user_tag()}"
        self._limit = capacity
        self.capacity = capacity * (1 - 2 * _SHARE_BETWEEN_SWEEPS)
        self._room = 0
        try:
            files.make_private_folder(self._folder)
        except OSError as error:
            raise ConfigError(f"kv_cache_dir {folder} cannot be used: {error}.") from None

    def has(self, keys: Sequence[str]) -> list[bool]:
        return [os.path.exists(self._path(key)) for key in keys]

    def get(self, key: str) -> bytes | None:
        try:
            return files.read_replaceable(self._path(key))
        except FileNotFoundError:
            return None

    def put(self, key: str, entry: bytes) -> None:
        if not self._folder.exists():  # It may be deleted at any time.
            files.make_private_folder(self._folder)
        if len(entry) > self._room:
            self._room = max(len(entry), int(self._limit * _SHARE_BETWEEN_SWEEPS))
            self._shrink_to(self._limit - self._room)
        self._room -= len(entry)
        with write_atomically(self._path(key)) as file:
            file.write(entry)

    def touch(self, keys: Sequence[str]) -> None:
        # The system's own times move in ticks, which would lose the order.
        for moment, key in enumerate(keys, time.time_ns()):
            with contextlib.suppress(FileNotFoundError):
                os.utime(self._path(key), ns=(moment, moment))

    def discard(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / f"{key[2:]}.page"

    def _shrink_to(self, size: int) -> None:
        entries = []
        for part in self._folder.glob("??"):
            remove_abandoned(part)
            for path in part.glob("*.page"):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        for _, own_size, path in sorted(entries, reverse=True):
            if (size := size - own_size) < 0:
                path.unlink(missing_ok=True)
