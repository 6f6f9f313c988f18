"""Fetches one file of the hub over several connections, and goes on where each one has stopped.

An unfinished file has its full length, with holes, and then a trailer that holds the position of
each part's next byte. The trailer is cut off when the file is whole.
"""

import os
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

# A single connection to the hub does not fill a fast link.
_CONNECTIONS = 8
_LEAST_PART_BYTES = 2**26
# The hub refuses to send more than 50 GB in one answer.
_RANGE_BYTES = 2**32
_ATTEMPTS_WITHOUT_PROGRESS = 4
_PAUSE_SECONDS = 0.5
_POSITION = struct.Struct("<Q")
_TRAILER_BYTES = _CONNECTIONS * _POSITION.size


@dataclass
class _Part:
    index: int
    start: int
    end: int
    position: int


class _NoRangesError(Exception):
    """A mirror has answered a range with the whole file."""


class RangeDownload:
    def __init__(self, url: str, path: Path, size: int) -> None:
        self._url, self._path, self._size = url, path, size
        self._reporting, self._stopped = threading.Lock(), threading.Event()
        path.touch()
        self._parts = self._read_parts()

    def _read_parts(self) -> list[_Part]:
        count = min(max(1, self._size // _LEAST_PART_BYTES), _CONNECTIONS)
        bounds = [self._size * index // count for index in range(count + 1)]
        with self._path.open("rb") as file:
            file.seek(self._size)
            trailer = file.read(_TRAILER_BYTES).ljust(_TRAILER_BYTES, b"\0")
        is_whole, parts = self._path.stat().st_size == self._size, []
        for index, (start, end) in enumerate(pairwise(bounds)):
            (stored,) = _POSITION.unpack_from(trailer, index * _POSITION.size)
            position = end if is_whole else min(max(start, stored), end)
            parts.append(_Part(index, start, end, position))
        return parts

    @property
    def done(self) -> int:
        """The bytes that have arrived."""
        return sum(part.position - part.start for part in self._parts)

    def complete(self, report: Callable[[int], None]) -> None:
        """Calls `report` with `done`, from one thread at a time, and stops if that raises."""
        if self.done < self._size:
            os.truncate(self._path, self._size + _TRAILER_BYTES)
        if len(self._parts) > 1:
            self._try_in_parallel(report)
        try:
            for part in self._parts:
                self._complete_part(part, report)
        except _NoRangesError:
            self._parts = [_Part(0, 0, self._size, 0)]
            self._complete_part(self._parts[0], report)
        os.truncate(self._path, self._size)

    def _try_in_parallel(self, report: Callable[[int], None]) -> None:
        """A part that fails is left for later, since a mirror may limit the connections."""
        with ThreadPoolExecutor(len(self._parts)) as pool:
            try:
                attempts = [pool.submit(self._complete_part, part, report) for part in self._parts]
                for attempt in as_completed(attempts):
                    if not isinstance(attempt.exception(), Exception):
                        attempt.result()  # It raises if the download was cancelled.
            except BaseException:
                self._stopped.set()
                raise

    def _complete_part(self, part: _Part, report: Callable[[int], None]) -> None:
        """Tries again for as long as the attempts bring the part further."""
        from huggingface_hub.errors import HfHubHTTPError

        failures, furthest = 0, part.position
        while part.position < part.end and not self._stopped.is_set():
            problem: Exception = ConnectionError("the server's answer ended early")
            try:
                self._fetch_range(part, report)
            except _NoRangesError:
                raise
            except HfHubHTTPError as error:
                status = error.response.status_code
                if status < 500 and status not in (408, 429):
                    raise
                problem = error
            except Exception as error:  # The HTTP library depends on huggingface_hub's version.
                problem = error
            if part.position > furthest:
                failures, furthest = 0, part.position
            elif (failures := failures + 1) == _ATTEMPTS_WITHOUT_PROGRESS:
                raise problem
            time.sleep(_PAUSE_SECONDS * failures)

    def _fetch_range(self, part: _Part, report: Callable[[int], None]) -> None:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
        )

        start, last = part.position, min(part.end, part.position + _RANGE_BYTES) - 1
        headers = {"Range": f"bytes={start}-{last}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        request = get_session().stream(
            "GET", self._url, headers=build_hf_headers() | headers, timeout=timeout
        )
        with request as answer, self._path.open("r+b") as file:
            hf_raise_for_status(answer)
            if answer.status_code != 206:
                if len(self._parts) > 1:
                    raise _NoRangesError
                part.position = 0
            elif not answer.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                raise ConnectionError("the server sent another part of the file than was asked for")
            for chunk in answer.iter_bytes():
                if part.position + len(chunk) > part.end:
                    raise ConnectionError("the server sent more bytes than it had announced")
                # Each seek flushes, so after a kill the trailer is never ahead of the bytes.
                file.seek(part.position)
                file.write(chunk)
                file.seek(self._size + part.index * _POSITION.size)
                file.write(_POSITION.pack(part.position + len(chunk)))
                file.flush()
                with self._reporting:
                    part.position += len(chunk)
                    report(self.done)
                if self._stopped.is_set():
                    return
