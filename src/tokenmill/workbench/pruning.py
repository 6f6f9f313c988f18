"""Removes what is no longer needed from tokenmill's cache."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from tokenmill.backends.cpu import packed_cache
from tokenmill.contracts.storage import home, remove_abandoned
from tokenmill.loaders.sources import downloads
from tokenmill.workbench.inventory import size_of

_DAY_SECONDS = 24 * 3600


def prune(unused_days: float, downloads_too: bool) -> Iterator[tuple[str, int]]:
    """Yields the name and the size of all that it removes. Other programs' caches stay."""
    remove_abandoned(packed_cache.folder())
    for entry in packed_cache.list_entries():
        status = entry.path.stat()
        is_useless = entry.model is None or not Path(entry.model).exists()
        if is_useless or time.time() - status.st_mtime >= unused_days * _DAY_SECONDS:
            entry.path.unlink()
            yield f"packed weights of {entry.model or 'another version'}", status.st_size
    if not packed_cache.list_entries():
        shutil.rmtree(home() / "digests", ignore_errors=True)
    for folder in downloads.remove_downloads(downloads_too):
        yield f"download {folder.name}", size_of(folder)
