"""One start of a job, on a thread of its own: from wherever it stood to its end, or to a stop."""

import asyncio
import contextlib
import json
import logging
import sqlite3
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from queue import Empty, SimpleQueue

from tokenmill.batch.index import RowIndex
from tokenmill.batch.reading import RowReader
from tokenmill.batch.results import JOB_DIGITS, ResultsFile, failure_line, result_line
from tokenmill.batch.rows import BatchFileError, InputRow, Json
from tokenmill.loading.fingerprint import Aspects, differences
from tokenmill.server.batch_records import (
    BatchErrors,
    BatchUsage,
    Ending,
    FileObject,
    RequestCounts,
    StoredJob,
    new_id,
    now,
)
from tokenmill.server.batch_store import Account
from tokenmill.server.batches.sending import Outcome, RowSender
from tokenmill.server.errors import ApiError, openai_body
from tokenmill.server.middleware.callers import Caller

logger = logging.getLogger(__name__)

_MOST_FRUITLESS_STARTS = 5
_MOST_IGNORED_LOGGED = 20
_MODEL_FAULTS = ("model_load_failed", "engine_failed")
_POLL_SECONDS = 0.1
_SAVE_SECONDS = 1.0


class _StoppedError(Exception):
    """The server is shutting down."""


class _CancelledError(Exception):
    pass


def _must_wait(error: ApiError) -> bool:
    """Whether the server cannot run any row now, so that the error is not the row's own."""
    return error.status in (429, 503)


class JobRun:
    """Whoever calls `run` holds the job's lock."""

    def __init__(
        self,
        account: Account,
        job: StoredJob,
        sender: RowSender,
        loop: asyncio.AbstractEventLoop,
        stop: threading.Event,
    ) -> None:
        self._account = account
        self._job = job
        self._batch = job.batch
        self._sender = sender
        self._loop = loop
        self._stop = stop
        self._work = account.work_folder(job.batch.id)
        self._ignored: set[str] = set()

    def run(self) -> None:
        """Returns with the job unfinished if the server stops, or a model is unavailable."""
        with (
            contextlib.closing(RowIndex()) as self._index,
            contextlib.closing(ResultsFile(self._work / "results")) as self._results,
            contextlib.suppress(_StoppedError),
        ):
            if self._job.ending is None:
                self._advance()
            if self._job.ending is not None:
                self._publish()

    def _advance(self) -> None:
        job = self._job
        job.fruitless_starts += 1
        self._account.save_job(job)
        try:
            self._read_input()
            self._count_saved_results()
            self._check_cancelled()
            if job.fruitless_starts > _MOST_FRUITLESS_STARTS:
                message = f"The job has started {_MOST_FRUITLESS_STARTS} times without a result."
                raise ApiError(500, message, code="no_progress")
            self._batch.status = "in_progress"
            self._batch.in_progress_at = self._batch.in_progress_at or now()
            self._account.save_job(job)
            self._run_rows()
            self._end("completed")
        except _StoppedError:
            job.fruitless_starts = 0
        except _CancelledError:
            self._end("cancelled")
        except BatchFileError as error:
            self._end("failed", BatchErrors.of(error.code, f"The input file {error}"))
        except ApiError as error:
            if _must_wait(error) and error.code not in _MODEL_FAULTS:
                job.fruitless_starts = 0
            if _must_wait(error) and job.fruitless_starts < _MOST_FRUITLESS_STARTS:
                logger.warning("%s waits, and will go on later: %s", self._batch.id, error)
            else:
                self._end("failed", BatchErrors.of(error.code or "server_error", str(error)))
        except (OSError, sqlite3.Error):
            job.fruitless_starts = 0  # A full disk is no fault of the job's, which waits for room.
            raise
        finally:
            self._account.save_job(job)

    def _read_input(self) -> None:
        reader = RowReader(self._work / "input", self._job.input_name)
        for row in reader:
            self._index.add(row)
            self._check_stopped()
        self._batch.request_counts.total = self._index.total
        self._log_ignored(reader.ignored)

    def _log_ignored(self, names: Iterable[str]) -> None:
        if len(self._ignored) < _MOST_IGNORED_LOGGED and (new := set(names) - self._ignored):
            self._ignored |= new
            logger.info("%s ignores the fields %s.", self._batch.id, ascii(sorted(new)))

    def _count_saved_results(self) -> None:
        self._batch.request_counts = RequestCounts(total=self._batch.request_counts.total)
        self._batch.usage = BatchUsage()
        for result in self._results.saved(cuts_damage=True):
            self._index.add_result(result)
            self._count(result.has_failed, result.usage)

    def _run_rows(self) -> None:
        self._account.measure()
        caller = Caller(self._account.key_name, self._job.owner)
        rows = self._index.pending()
        in_flight: set[Future[Outcome]] = set()
        finished: SimpleQueue[Future[Outcome]] = SimpleQueue()
        next_save = time.monotonic() + _SAVE_SECONDS
        try:
            while True:
                while len(in_flight) <= self._sender.most_at_once and (row := next(rows, None)):
                    sending = self._sender.send(row, self._job, caller)
                    future = asyncio.run_coroutine_threadsafe(sending, self._loop)
                    future.add_done_callback(finished.put)
                    in_flight.add(future)
                if not in_flight:
                    return
                with contextlib.suppress(Empty):
                    in_flight.remove(future := finished.get(timeout=_POLL_SECONDS))
                    self._check_stopped()
                    self._write(future.result())
                self._check_stopped()
                self._check_cancelled()
                if time.monotonic() > next_save:
                    self._account.save_job(self._job)
                    next_save = time.monotonic() + _SAVE_SECONDS
        finally:
            for future in in_flight:
                future.cancel()

    def _write(self, outcome: Outcome) -> None:
        row, reply, job_digits = outcome.row, outcome.reply, self._batch.id[-JOB_DIGITS:]
        usage: Json = {}
        self._log_ignored(outcome.ignored)
        if isinstance(reply, str):
            for name, aspects in outcome.fingerprints:
                self._require_same_model(name, aspects)
            line, usage = result_line(job_digits, row, reply), json.loads(reply).get("usage") or {}
        elif _must_wait(reply):
            raise reply
        elif reply.code == "model_not_found" and self._is_own_model(row):
            raise ApiError(503, str(reply), code=reply.code)
        else:
            line = failure_line(job_digits, row, reply.status, openai_body(reply)["error"])
        self._account.charge(len(line))
        self._results.append(line)
        self._count(not isinstance(reply, str), usage)
        if self._job.fruitless_starts:
            self._job.fruitless_starts = 0
            self._account.save_job(self._job)

    def _is_own_model(self, row: InputRow) -> bool:
        """Whether the job has found the row's model before, so that it has been removed since."""
        name = row.body.get("model") or self._job.default_model
        return isinstance(name, str) and name in self._job.models

    def _require_same_model(self, name: str, aspects: Aspects) -> None:
        if name not in self._job.fingerprints:
            self._job.fingerprints[name] = aspects
            self._account.save_job(self._job)
        elif aspects != (first := self._job.fingerprints[name]):
            logger.warning("%s has changed in: %s.", name, differences(first, aspects))
            message = (
                f"The model {name} has changed since the job's first results. The output file has "
                "those, and none of the changed model. Send the other rows as a new job."
            )
            raise ApiError(409, message, code="model_changed")

    def _count(self, has_failed: bool, usage: Json) -> None:
        counts, total = self._batch.request_counts, self._batch.usage
        counts.failed += has_failed
        counts.completed += not has_failed
        # The Responses API has the second of each pair of names.
        read = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        written = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
        total.input_tokens += usage.get("prompt_tokens") or usage.get("input_tokens") or 0
        total.output_tokens += usage.get("completion_tokens") or usage.get("output_tokens") or 0
        total.input_tokens_details.cached_tokens += read.get("cached_tokens") or 0
        total.output_tokens_details.reasoning_tokens += written.get("reasoning_tokens") or 0
        total.total_tokens = total.input_tokens + total.output_tokens

    def _check_stopped(self) -> None:
        if self._stop.is_set():
            raise _StoppedError

    def _check_cancelled(self) -> None:
        self._batch.cancelling_at = self._account.cancelled_at(self._batch.id)
        if self._batch.cancelling_at is not None:
            raise _CancelledError

    def _end(self, ending: Ending, errors: BatchErrors | None = None) -> None:
        self._job.ending, self._job.file_ids = ending, (new_id("file-"), new_id("file-"))
        self._batch.status = "cancelling" if ending == "cancelled" else "finalizing"
        self._batch.finalizing_at, self._batch.errors = now(), errors

    def _publish(self) -> None:
        """Writes the results and the errors to a file each, in the order of their rows."""
        job, batch = self._job, self._batch
        assert job.ending is not None and job.file_ids is not None
        if not self._index.total and batch.request_counts.total:
            self._read_input()
        self._count_saved_results()
        if batch.request_counts.completed:
            batch.output_file_id = self._write_file(job.file_ids[0], failed=False)
        if batch.request_counts.failed:
            batch.error_file_id = self._write_file(job.file_ids[1], failed=True)
        batch.status = job.ending
        setattr(batch, f"{job.ending}_at", now())
        self._account.save_job(job)
        counts = batch.request_counts
        logger.info("%s %s: %s", batch.id, job.ending, counts)

    def _write_file(self, file_id: str, failed: bool) -> str:
        with self._account.writing_content(file_id) as content:
            self._results.copy(self._index.spans(failed), content)
            size = content.tell()
        file = FileObject(
            id=file_id,
            bytes=size,
            created_at=now(),
            expires_at=now() + self._job.output_seconds,
            filename=f"{self._batch.id}_{'error' if failed else 'output'}.jsonl",
            purpose="batch_output",
        )
        self._account.save_file(self._job.owner, file)
        return file_id
