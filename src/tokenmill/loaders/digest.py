"""Digests of file contents, remembered so that a launch need not read the weights again."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from tokenmill.loaders.files import changed, read_blocks, stamp_of
from tokenmill.system.storage import home, write_atomically

# A file's times move in ticks of up to two seconds, so a younger file could change unseen.
_SETTLED_AFTER_SECONDS = 2
# Shows that a memo is whole.
_END = ".\n"


def digest_files(paths: Iterable[Path]) -> str:
    digests = (remembered([path], "sha256", partial(_digest_file, path)) for path in paths)
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def remembered(paths: Sequence[Path], question: str, answer: Callable[[], str]) -> str:
    """The answer to a question about these files' content, which is kept until one changes."""
    statuses = {path: path.stat() for path in paths}
    identity = [
        (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for path, status in statuses.items()
    ]
    memo = home() / "digests" / hashlib.sha256(repr((question, identity)).encode()).hexdigest()
    with contextlib.suppress(OSError, UnicodeError):
        if (text := memo.read_text("ascii")).endswith(_END):
            return text.removesuffix(_END)

    youngest = max(status.st_ctime for status in statuses.values())
    is_settled = time.time() - youngest > _SETTLED_AFTER_SECONDS
    text = answer()
    for path, status in statuses.items():
        if stamp_of(path.stat()) != stamp_of(status):
            raise changed(path)
    if is_settled:
        # Without the memo the next launch is only slower; the packed cache reports the cause.
        with contextlib.suppress(OSError), write_atomically(memo) as file:
            file.write((text + _END).encode())
    return text


def _digest_file(path: Path) -> str:
    content = hashlib.sha256()
    for block in read_blocks(path):
        content.update(block)
    return content.hexdigest()
