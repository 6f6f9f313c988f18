"""Digests of file contents, remembered so that a launch need not read the weights again."""

import contextlib
import hashlib
import time
from collections.abc import Iterable
from pathlib import Path

from tokenmill.contracts.storage import home, write_atomically
from tokenmill.loaders.files import changed, read_blocks, stamp_of

# A file's times move in ticks of up to two seconds, so a younger file could change unseen.
_SETTLED_AFTER_SECONDS = 2


def digest_files(paths: Iterable[Path]) -> str:
    return hashlib.sha256("".join(map(_digest_file, paths)).encode()).hexdigest()


def _digest_file(path: Path) -> str:
    status = path.stat()
    identity = (path.resolve(), status.st_ino, status.st_size)
    times = (status.st_mtime_ns, status.st_ctime_ns)
    memo = home() / "digests" / hashlib.sha256(repr((identity, times)).encode()).hexdigest()
    with contextlib.suppress(OSError, UnicodeError):
        if len(remembered := memo.read_text("ascii")) == 64:
            return remembered

    settled = time.time() - status.st_ctime > _SETTLED_AFTER_SECONDS
    content = hashlib.sha256()
    for block in read_blocks(path):
        content.update(block)
    if stamp_of(path.stat()) != stamp_of(status):
        raise changed(path)
    if settled:
        # Without the memo the next launch is only slower; the packed cache reports the cause.
        with contextlib.suppress(OSError), write_atomically(memo) as file:
            file.write(content.hexdigest().encode())
    return content.hexdigest()
