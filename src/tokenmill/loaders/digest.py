"""Digests of file contents, remembered so that a launch need not read the weights again."""

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tokenmill.loaders.files import changed, stamp_from, stamp_of
from tokenmill.system import host
from tokenmill.system.files import status_of
from tokenmill.system.storage import home, write_atomically

Statuses = Mapping[Path, os.stat_result]

# A file's times move in ticks of up to two seconds, so a younger file could change unseen.
_SETTLED_AFTER_SECONDS = 2
# Shows that a memo is whole.
_END = ".\n"
_SEGMENT_BYTES = 32 << 20
_BLOCK_BYTES = 1 << 18
# Hosts compare digests, so the memo of a digest that was computed in another way must not be used.
_DIGEST_KIND = f"sha256 of segments of {_SEGMENT_BYTES}"


class _HeadStart(threading.Thread):
    """Hashes a file's first segments, while the program's start keeps another core busy."""

    def __init__(self, path: Path, status: os.stat_result) -> None:
        super().__init__(name="tokenmill-digest", daemon=True)
        self.identity = _identity({path: status})
        self.digests: list[bytes] = []
        self.is_stopped = False
        self._path, self._size = path, status.st_size

    def run(self) -> None:
        # Whole segments, since this thread waits for the GIL after each read and each hash.
        block = memoryview(bytearray(_SEGMENT_BYTES))
        with contextlib.suppress(OSError):  # The load reports it.
            for start in range(0, self._size, _SEGMENT_BYTES):
                if self.is_stopped:
                    return
                self.digests.append(_digest_segment(self._path, start, block))


_head_starts: list[_HeadStart] = []


def start_digest(path: Path) -> None:
    """Begin the digest of a file that is about to be loaded, unless it is known."""
    with contextlib.suppress(OSError):
        statuses = {path: status_of(path)}
        is_new = path.is_file() and not _memo_path(_DIGEST_KIND, statuses).exists()
        if is_new and _are_settled(statuses) and host.thread_budget().count > 1:
            _head_starts.append(head_start := _HeadStart(path, statuses[path]))
            head_start.start()


def pause_digests() -> None:
    """Free the cores for a load, which may need no digest. `digest_files` does the rest."""
    for head_start in _head_starts:
        head_start.is_stopped = True


def digest_files(paths: Iterable[Path]) -> str:
    digests = (remembered([path], _DIGEST_KIND, partial(_digest_file, path)) for path in paths)
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def remembered(paths: Sequence[Path], question: str, answer: Callable[[], str]) -> str:
    """The answer to a question about these files' content, which is kept until one changes."""
    statuses = {path: status_of(path) for path in paths}
    memo = _memo_path(question, statuses)
    with contextlib.suppress(OSError, UnicodeError):
        if (text := memo.read_text("ascii")).endswith(_END):
            return text.removesuffix(_END)

    is_settled = _are_settled(statuses)
    text = answer()
    for path, status in statuses.items():
        if stamp_of(path) != stamp_from(status):
            raise changed(path)
    if is_settled:
        # Without the memo the next launch is only slower; the packed cache reports the cause.
        with contextlib.suppress(OSError), write_atomically(memo) as file:
            file.write((text + _END).encode())
    return text


def _identity(statuses: Statuses) -> list[tuple[object, ...]]:
    return [
        (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for path, status in statuses.items()
    ]


def _memo_path(question: str, statuses: Statuses) -> Path:
    key = hashlib.sha256(repr((question, _identity(statuses))).encode())
    return home() / "digests" / key.hexdigest()


def _are_settled(statuses: Statuses) -> bool:
    youngest = max(status.st_ctime for status in statuses.values())
    return time.time() - youngest > _SETTLED_AFTER_SECONDS


def _digest_file(path: Path) -> str:
    """The SHA-256 of the SHA-256 of each segment, since one hash cannot use several cores."""
    pause_digests()
    status = status_of(path)
    begun = (own.digests for own in _head_starts if own.identity == _identity({path: status}))
    digests = list(next(begun, []))
    starts = range(len(digests) * _SEGMENT_BYTES, status.st_size, _SEGMENT_BYTES)
    with ThreadPoolExecutor(host.thread_budget().count) as pool:
        digests += pool.map(partial(_digest_segment, path), starts)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _digest_segment(path: Path, start: int, block: memoryview | None = None) -> bytes:
    content, block = hashlib.sha256(), block or memoryview(bytearray(_BLOCK_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_SEGMENT_BYTES // len(block)):
            content.update(block[: file.readinto(block)])
    return content.digest()
