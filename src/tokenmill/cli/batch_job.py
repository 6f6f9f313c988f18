"""The work of `tokenmill batch`: which results a file has, and how it gets the others."""

import contextlib
import hashlib
import json
import logging
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.api.batches import Failure, Row, as_completed
from tokenmill.api.openai import schema
from tokenmill.api.openai.endpoints import CHAT, COMPLETIONS, EMBEDDINGS, RERANK, Endpoint
from tokenmill.api.sync_engine import Engine
from tokenmill.batch.index import RowIndex
from tokenmill.batch.reading import RowReader
from tokenmill.batch.results import JOB_DIGITS, ResultsFile, failure_line, result_line
from tokenmill.batch.rows import (
    CHAT_URL,
    COMPLETIONS_URL,
    EMBEDDINGS_URL,
    RERANK_URL,
    BatchFileError,
    InputRow,
    Json,
    canonical_url,
)
from tokenmill.cli.batch_progress import Progress
from tokenmill.cli.output import notice
from tokenmill.contracts.errors import BadRequestError, ConfigError
from tokenmill.loading.fingerprint import Aspects, differences
from tokenmill.server.errors import as_api_error, openai_body
from tokenmill.server.foreign_fields import own_fields
from tokenmill.system.storage import NO_ROOM_ERRORS, data_home, write_atomically

logger = logging.getLogger(__name__)

_RECORD_VERSION = 1
_ENDPOINTS: dict[str, tuple[Endpoint[Any, Any], type]] = {
    CHAT_URL: (CHAT, schema.ChatOptions),
    COMPLETIONS_URL: (COMPLETIONS, schema.CompletionOptions),
    EMBEDDINGS_URL: (EMBEDDINGS, schema.EmbeddingOptions),
    RERANK_URL: (RERANK, schema.RerankOptions),
}
_MOST_MODELS_SHOWN = 5
_MOST_IGNORED_SHOWN = 20
_FIELD_ADVICE = " --prompt-field names the one that holds the prompt."
_OTHER_OUTPUT = "Choose another --output, or add --force to discard its content and start again."


@dataclass
class JobOptions:
    endpoint: str | None
    """For plain rows. None is the one that suits the model."""
    shared: Json
    """Each applies to the rows whose endpoint has such an option, unless they set it."""
    seed: int

    def __post_init__(self) -> None:
        if self.endpoint is not None:
            self.endpoint = canonical_url(self.endpoint)
            if self.endpoint not in (CHAT_URL, COMPLETIONS_URL, EMBEDDINGS_URL):
                raise ConfigError("--endpoint must be chat, completions or embeddings.")
        for name in self.shared:
            kinds = [kind for _, kind in _ENDPOINTS.values() if name in kind.__annotations__]
            if not kinds or name in ("request_id", "extra_body", "stream_options", "model"):
                raise ConfigError(f"--options: {name} is not an option of a batch's rows.")
            refusals = [_refusal(kind, name, self.shared[name]) for kind in kinds]
            if all(refusals):
                raise ConfigError(f"--options: {refusals[0]}")

    def defaults_for(self, kind: type) -> Json:
        return {name: value for name, value in self.shared.items() if name in kind.__annotations__}

    def seed_for(self, row: InputRow) -> int:
        """Equal prompts then get different samples, and a row gets the same one in every run."""
        digest = hashlib.sha256(json.dumps([self.seed, row.custom_id]).encode()).digest()
        return int.from_bytes(digest[:7], "big")


@contextlib.contextmanager
def open_job(source: Path, output: Path, prompt_field: str | None, force: bool) -> Iterator["Job"]:
    """Reads both files, so that their faults show before a model is loaded."""
    target = output.resolve()
    if target.exists() and not target.is_file():
        raise ConfigError(f"{output} is not a regular file, so the job could not be resumed.")
    if target.exists() and source.exists() and target.samefile(source):
        raise ConfigError(f"{output} is the input. Choose another --output.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(_index_errors())
        stack.enter_context(_output_errors(target))
        index = stack.enter_context(contextlib.closing(RowIndex()))
        reader = RowReader(source, source.name, prompt_field, _FIELD_ADVICE)
        with _named(source):
            for row in reader:
                index.add(row)
        with _named(output):
            results = stack.enter_context(contextlib.closing(ResultsFile(target)))
        job = Job(reader, index, results, output)
        if not force:
            job.check_saved_results(source)
        yield job


class Job:
    def __init__(
        self, reader: RowReader, index: RowIndex, results: ResultsFile, output: Path
    ) -> None:
        self._reader = reader
        self._index = index
        self._results = results
        self._output = output
        self._saved_job: str | None = None
        """The id of the job whose results the output file has, if it has any."""
        self._ignored: set[str] = set()
        self.failures = 0

    def check_saved_results(self, source: Path) -> None:
        """Failures do not count: their rows run again, and may have been corrected."""
        with _named(self._output, _OTHER_OUTPUT):
            for result in self._results.saved():
                if result.has_failed:
                    continue
                if not self._index.add_result(result):
                    raise BatchFileError(
                        f"has in line {result.line} the result of the row "
                        f"{json.dumps(result.custom_id)}, which has since changed in {source} or "
                        "been removed from it. To keep the other results, delete that line."
                    )
                self._saved_job = self._saved_job or result.job
                if result.job != self._saved_job:
                    raise BatchFileError(f"has a result of another job in line {result.line}.")

    def choose_model(self, given: str | None) -> str:
        named = self._index.models(_MOST_MODELS_SHOWN)
        if given is None and len(named) != 1:
            cause = f"name several models: {_listed(named)}" if named else "name no model"
            raise ConfigError(f"The rows {cause}. Give the one that runs them all with --model.")
        return named[0] if given is None else given

    def run(self, engine: Engine, options: JobOptions) -> None:
        plain_url = options.endpoint or _usual_url(engine)
        aspects = engine._slot.fingerprint.aspects | self._aspects_of(options, plain_url)
        job_id = hashlib.sha256(json.dumps(sorted(aspects.items())).encode()).hexdigest()
        job_id = job_id[:JOB_DIGITS]
        if self._saved_job not in (None, job_id):
            raise ConfigError(_mismatch(self._output, str(self._saved_job), aspects))
        _save_record(job_id, aspects)
        self._results.keep_only(self._index.spans())
        self._announce(engine, options, plain_url)
        with Progress(self._index.total, self._index.count_results()) as progress:
            self._run_rows(engine, options, plain_url, job_id, progress)
            for result in self._results.saved():
                self._index.add_result(result)
            self._results.keep_only(self._index.spans())
        self.failures = progress.failures
        notice(f"{progress.summary()} They are in {self._output}.")

    def _aspects_of(self, options: JobOptions, plain_url: str) -> Aspects:
        aspects = {f"--options {name}": json.dumps(one) for name, one in options.shared.items()}
        return aspects | {"--seed": str(options.seed), "--endpoint": plain_url}

    def _announce(self, engine: Engine, options: JobOptions, plain_url: str) -> None:
        own_names = {engine._slot.get().name, *engine.adapters}
        others = [name for name in self._index.models(_MOST_MODELS_SHOWN) if name not in own_names]
        if others and not engine.adapters:
            notice(f"The rows that name {_listed(others)} run on the model of --model instead.")
        if self._reader.options:
            notice(f"These fields are options of their rows: {_listed(self._reader.options)}.")
        urls = {url or plain_url for url in self._index.urls(len(_ENDPOINTS) + 1)}
        kinds = [kind for url, (_, kind) in _ENDPOINTS.items() if url in urls]
        used = {name for kind in kinds for name in options.defaults_for(kind)}
        if unused := options.shared.keys() - used:
            notice(f"No row's endpoint has these options: {_listed(unused)}.")
        self._announce_ignored(self._reader.ignored)

    def _announce_ignored(self, names: Iterable[str]) -> None:
        if len(self._ignored) < _MOST_IGNORED_SHOWN and (new := set(names) - self._ignored):
            self._ignored |= new
            notice(f"These fields have no effect: {_listed(sorted(new)[:_MOST_IGNORED_SHOWN])}.")

    def _run_rows(
        self, engine: Engine, options: JobOptions, plain_url: str, job_id: str, progress: Progress
    ) -> None:
        def fail(row: InputRow, error: Failure) -> None:
            refusal = as_api_error(error)
            details = openai_body(refusal)["error"]
            self._results.append(failure_line(job_id, row, refusal.status, details))
            progress.add_failure(row.line, str(error))

        def calls() -> Iterator[Row[InputRow, Any]]:
            for row in self._index.pending():
                try:
                    yield self._call(engine, options, row, row.url or plain_url)
                except BadRequestError as error:
                    fail(row, error)

        with contextlib.closing(as_completed(engine._slot, calls())) as finished:
            for row, result in finished:
                if isinstance(result, Failure):
                    fail(row, result)
                    continue
                if getattr(result.usage, "extra", None) is not None:
                    result.usage.extra = None  # Its timings would differ from run to run.
                self._results.append(result_line(job_id, row, result.model_dump_json()))
                progress.add_result(result.usage.total_tokens)

    def _call(
        self, engine: Engine, options: JobOptions, row: InputRow, url: str
    ) -> Row[InputRow, Any]:
        body = row.body_for(url)
        if url not in _ENDPOINTS:
            raise BadRequestError(f"url must be one of {', '.join(_ENDPOINTS)}.")
        endpoint, kind = _ENDPOINTS[url]
        if not engine.adapters:  # A result then names the model that really gave it.
            body.pop("model", None)
        fields, ignored = own_fields(body, endpoint.body)
        self._announce_ignored(ignored)
        defaults = options.defaults_for(kind)
        if "seed" in kind.__annotations__:
            defaults.setdefault("seed", options.seed_for(row))
        return Row(row, endpoint, fields, defaults)


def _refusal(kind: type, name: str, value: object) -> str:
    try:
        schema.parse(kind, {name: value})
    except BadRequestError as error:
        return str(error)
    return ""


def _usual_url(engine: Engine) -> str:
    return {"embed": EMBEDDINGS_URL, "chat": CHAT_URL}.get(engine._slot.use, COMPLETIONS_URL)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(json.dumps(name[:100]) for name in sorted(names))


def _record_path(job_id: str) -> Path:
    return data_home() / "batch" / "command" / f"{job_id}.json"


def _save_record(job_id: str, aspects: Aspects) -> None:
    """The job id alone shows a later run that its settings differ. The record shows which."""
    try:
        with write_atomically(_record_path(job_id)) as file:
            file.write(json.dumps({"version": _RECORD_VERSION, "aspects": aspects}).encode())
    except OSError as error:
        logger.warning("The job's record cannot be saved: %s", error)


def _mismatch(output: Path, saved_job: str, aspects: Mapping[str, str]) -> str:
    cause = "another model or other options"
    with contextlib.suppress(OSError, ValueError):
        match json.loads(_record_path(saved_job).read_bytes()):
            case {"version": 1, "aspects": dict(before)}:
                cause += f". What differs: {differences(before, aspects)}"
    return f"{output} has results of {cause}. {_OTHER_OUTPUT}"


@contextlib.contextmanager
def _named(path: Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except BatchFileError as error:
        raise ConfigError(f"{path} {error} {advice}".rstrip()) from None


@contextlib.contextmanager
def _output_errors(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM_ERRORS or error.filename != str(output):
            raise
        raise ConfigError(
            f"{output} cannot be written: {error.strerror}. Make room for twice its final size, "
            "or move it to another disk and give the new path as --output."
        ) from None


@contextlib.contextmanager
def _index_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise ConfigError(
            f"The rows cannot be sorted in a temporary file: {error}. "
            "Set TMPDIR to a folder with room for three times the input."
        ) from None
