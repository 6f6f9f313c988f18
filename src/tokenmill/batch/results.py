"""A job's results, in the lines of OpenAI's batch output.

The file is the only record of which rows are done. Each result is appended in one piece, so a
process that is killed leaves whole lines and at most one unfinished one.
"""

import codecs
import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from tokenmill.batch.rows import ROW_DIGITS, BatchFileError, InputRow, Json
from tokenmill.system import files
from tokenmill.system.storage import naming_full_disk

JOB_DIGITS = 16
"""A result's id has this many hexadecimal digits for its job, and then its row's digest."""

# OpenAI's own ids have another length, so its files are not taken for ours.
_ID = re.compile(rf"batch_req_([0-9a-f]{{{JOB_DIGITS}}})([0-9a-f]{{{ROW_DIGITS}}})")
_LINE_START = b'{"id":"batch_req_'
_START_OF_ID = re.compile(rb"[0-9a-f]*$|[0-9a-f]{%d}" % (JOB_DIGITS + ROW_DIGITS))

Span = tuple[int, int]
"""The offset and the size of a line, in bytes."""


@dataclass(frozen=True)
class SavedResult:
    line: int
    span: Span
    job: str
    row_digest: str
    custom_id: object
    has_failed: bool
    usage: Json


def result_line(job: str, row: InputRow, body: str) -> bytes:
    """`body` is the reply as JSON on one line."""
    return _line(job, row, 200, body, None)


def failure_line(job: str, row: InputRow, status: int, error: Json) -> bytes:
    """`error` is the object of that name in the body of OpenAI's refusals."""
    summary = {
        "code": error.get("code") or "invalid_request",
        "message": f"Line {row.line}: {error['message']}",
        "param": error.get("param"),
        "line": row.line,
    }
    return _line(job, row, status, json.dumps({"error": error}), summary)


def _line(job: str, row: InputRow, status: int, body: str, error: Json | None) -> bytes:
    response = f'{{"status_code":{status},"request_id":"req_{row.digest}","body":{body}}}'
    return (
        f'{{"id":"batch_req_{job}{row.digest}","custom_id":{json.dumps(row.custom_id)},'
        f'"response":{response},"error":{json.dumps(error)}}}\n'
    ).encode()


class ResultsFile:
    """Opens or creates the file, and locks it until `close`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = _open_locked(path)

    def close(self) -> None:
        with naming_full_disk(self._path):  # It writes what a failed `append` has left buffered.
            self._file.close()

    def append(self, line: bytes) -> None:
        with naming_full_disk(self._path):
            self._file.write(line)
            self._file.flush()

    def saved(self, cuts_damage: bool = False) -> Iterator[SavedResult]:
        """The results so far. Once all have been read, an unfinished last line is cut off.

        Any other line that is no result is an error, or with `cuts_damage` the file's new end.
        """
        offset = self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if result := _read_line(number, (offset, len(line)), line):
                yield result
                if not line.endswith(b"\n"):
                    self.append(b"\n")
            elif cuts_damage or _is_unfinished(line):
                self._file.truncate(offset)
                return
            elif line.strip():
                raise BatchFileError(f"exists, and line {number} is not a result of this command.")
            offset += len(line)

    def copy(self, spans: Iterable[Span], target: IO[bytes]) -> None:
        for offset, size in spans:
            self._file.seek(offset)
            line = self._file.read(size)
            # An editor may have saved the file with a byte-order mark, or other line ends.
            target.write(line.removeprefix(codecs.BOM_UTF8).strip() + b"\n")

    def keep_only(self, spans: Iterable[Span]) -> None:
        """Replace the file with these of its lines. A kill leaves the old file or the new one."""
        partial = self._path.with_name(f".{self._path.name}.partial")
        partial.unlink(missing_ok=True)
        with naming_full_disk(self._path), contextlib.ExitStack() as cleanup:
            cleanup.callback(partial.unlink, missing_ok=True)
            new = cleanup.enter_context(_open_locked(partial))
            shutil.copymode(self._path, partial)
            self.copy(spans, new)
            new.flush()
            os.fsync(new.fileno())
            files.replace(partial, self._path, self._file)
            cleanup.pop_all()
        self._file.close()
        self._file = new


def _open_locked(path: Path) -> IO[bytes]:
    file = open(path, "a+b", opener=files.open_movable)  # noqa: SIM115
    with contextlib.suppress(BlockingIOError):
        files.lock(file.fileno())
        # The lock's last holder may have replaced the file since it was opened here.
        if os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return file
    file.close()
    raise BatchFileError("is being written by another process.")


def _is_unfinished(line: bytes) -> bool:
    """Whether it is the start of one of our lines."""
    start, rest = line[: len(_LINE_START)], line[len(_LINE_START) :]
    is_ours = _LINE_START.startswith(start) and _START_OF_ID.match(rest) is not None
    return is_ours and not line.endswith(b"\n")


def _read_line(number: int, span: Span, line: bytes) -> SavedResult | None:
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(line):
            case {
                "id": str(result_id),
                "custom_id": custom_id,
                "response": {"status_code": int(status), "body": {**body}},
            } if parts := _ID.fullmatch(result_id):
                usage = cast(Json, body.get("usage") or {})
                job, digest = parts.groups()
                return SavedResult(number, span, job, digest, custom_id, status != 200, usage)
    return None
