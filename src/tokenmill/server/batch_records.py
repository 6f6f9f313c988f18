"""The stored form of files and jobs, and OpenAI's objects for them."""

import secrets
import time
from typing import Literal

from pydantic import BaseModel, Field

Ending = Literal["completed", "failed", "cancelled"]


def new_id(prefix: str) -> str:
    """Ids sort by the time of their making, which orders lists and the queue."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def now() -> int:
    return int(time.time())


class FileObject(BaseModel):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"] = "processed"


class BatchError(BaseModel):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class BatchErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[BatchError]

    @staticmethod
    def of(code: str, message: str) -> "BatchErrors":
        return BatchErrors(data=[BatchError(code=code, message=message)])


class RequestCounts(BaseModel):
    total: int = 0
    completed: int = 0
    failed: int = 0


class InputTokensDetails(BaseModel):
    cached_tokens: int = 0


class OutputTokensDetails(BaseModel):
    reasoning_tokens: int = 0


class BatchUsage(BaseModel):
    input_tokens: int = 0
    input_tokens_details: InputTokensDetails = Field(default_factory=InputTokensDetails)
    output_tokens: int = 0
    output_tokens_details: OutputTokensDetails = Field(default_factory=OutputTokensDetails)
    total_tokens: int = 0


class BatchObject(BaseModel):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: str
    model: str | None
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None
    status: Literal["validating", "in_progress", "finalizing", "cancelling", Ending] = "validating"
    errors: BatchErrors | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    request_counts: RequestCounts = Field(default_factory=RequestCounts)
    usage: BatchUsage = Field(default_factory=BatchUsage)
    created_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    expires_at: None = None
    expired_at: None = None


class Record(BaseModel):
    version: Literal[1] = 1
    owner: str
    """The identity of the caller who created the file or job. Other callers cannot see it."""


class StoredFile(Record):
    file: FileObject


class StoredJob(Record):
    batch: BatchObject
    input_name: str
    output_seconds: int
    """How long the files of results are kept."""
    default_model: str | None = None
    """For rows that name none: the server's only model when the job was made."""
    fingerprints: dict[str, dict[str, str]] = Field(default_factory=dict)
    """By served name, the models that have given results."""
    fruitless_starts: int = 0
    """The starts since the last result. It bounds the retries of a row that crashes the server."""
    ending: Ending | None = None
    """Set before the files of results are written, so that a restart only repeats that."""
    file_ids: tuple[str, str] | None = None
    """The ids that those files get: the one of results, and the one of errors."""

    @property
    def has_ended(self) -> bool:
        return self.batch.status == self.ending

    @property
    def models(self) -> set[str]:
        """The names that a server needs to run the job."""
        return {*self.fingerprints, *filter(None, [self.batch.model])}
