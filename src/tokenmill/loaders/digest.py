"""Digests of file contents, remembered so that a launch need not read the weights again."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tokenmill.loaders.files import changed, stamp_of
from tokenmill.system import host
from tokenmill.system.storage import home, write_atomically

# A file's times move in ticks of up to two seconds, so a younger file could change unseen.
_SETTLED_AFTER_SECONDS = 2
# Shows that a memo is whole.
_END = ".\n"
_SEGMENT_BYTES = 32 << 20
_BLOCK_BYTES = 1 << 18
# Hosts compare digests, so the memo of a digest that was computed in another way must not be used.
_DIGEST_KIND = f"sha256 of segments of {_SEGMENT_BYTES}"


def digest_files(paths: Iterable[Path]) -> str:
    digests = (remembered([path], _DIGEST_KIND, partial(_digest_file, path)) for path in paths)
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
    """The SHA-256 of the SHA-256 of each segment, since one hash cannot use several cores."""
    starts = range(0, path.stat().st_size, _SEGMENT_BYTES)
    with ThreadPoolExecutor(host.thread_budget().count) as pool:
        digests = pool.map(partial(_digest_segment, path), starts)
        return hashlib.sha256(b"".join(digests)).hexdigest()


def _digest_segment(path: Path, start: int) -> bytes:
    content, block = hashlib.sha256(), memoryview(bytearray(_BLOCK_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_SEGMENT_BYTES // _BLOCK_BYTES):
            content.update(block[: file.readinto(block)])
    return content.digest()
