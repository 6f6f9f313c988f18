"""Prunes tokenmill's cache of packed weights and downloads."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from tokenmill.backends.cpu import packed_cache
from tokenmill.loaders.sources import downloads, hub
from tokenmill.loaders.sources.hub_files import unfinished_downloads
from tokenmill.loaders.sources.local_model import size_of
from tokenmill.system.files import disk_bytes
from tokenmill.system.storage import home, remove_abandoned

_DAY_SECONDS = 24 * 3600


def prune(unused_days: float, downloads_too: bool) -> Iterator[tuple[str, int]]:
    """Yields the name and the size of all that it removes. Other programs' caches stay."""
    remove_abandoned(packed_cache.folder())
    for entry in packed_cache.list_entries():
        size = size_of(entry.path)
        is_useless = entry.model is None or not Path(entry.model).exists()
        if is_useless or time.time() - entry.last_used >= unused_days * _DAY_SECONDS:
            packed_cache.remove(entry.path)
            yield f"packed weights of {entry.model or 'another version'}", size
    if not packed_cache.list_entries():
        for name in ("digests", "labels"):
            shutil.rmtree(home() / name, ignore_errors=True)
    for folder in downloads.remove_downloads(downloads_too):
        yield f"download {folder.name}", size_of(folder)
    for partial in unfinished_downloads(hub.cache_root(), downloads_too):
        repository = hub.repository_at(partial)
        with hub.repository_lock(repository):
            if partial.exists():  # The download that held the lock may have finished it.
                yield f"an unfinished download of {repository}", disk_bytes(partial)
                partial.unlink()
