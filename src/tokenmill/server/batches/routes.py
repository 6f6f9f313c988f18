"""/v1/files and /v1/batches. Another caller's file or job gets 404, as if it did not exist."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Generic, Literal, TypeVar

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from typing_extensions import Required, TypedDict

from tokenmill.batch.reading import RowReader
from tokenmill.batch.rows import BatchFileError, canonical_url
from tokenmill.contracts.errors import BadRequestError
from tokenmill.frontend.validation import validate
from tokenmill.server.batch_records import (
    BatchErrors,
    BatchObject,
    FileObject,
    StoredJob,
    new_id,
    now,
)
from tokenmill.server.batch_store import KEPT_SECONDS, MOST_FILES, Account, BatchStore
from tokenmill.server.batches.sending import ROUTES
from tokenmill.server.batches.worker import missing_models, served_name
from tokenmill.server.bodies import Json, json_response, read_object, report_ignored, split_known
from tokenmill.server.errors import ApiError
from tokenmill.server.middleware.callers import caller_of
from tokenmill.server.middleware.request_log import note
from tokenmill.server.openapi import described
from tokenmill.server.service import service_of
from tokenmill.server.uploads import Upload

logger = logging.getLogger(__name__)
router = APIRouter(tags=["OpenAI"])

Item = TypeVar("Item", FileObject, BatchObject)

_ROWS_SEARCHED_FOR_A_MODEL = 100


class ExpiresAfter(TypedDict, total=False):
    anchor: Literal["created_at"]
    seconds: Required[Annotated[int, Field(ge=3600, le=KEPT_SECONDS)]]


class UploadForm(TypedDict, total=False):
    purpose: Required[Literal["batch"]]
    expires_after: ExpiresAfter


class BatchBody(TypedDict, total=False):
    input_file_id: Required[str]
    endpoint: Required[str]
    completion_window: Annotated[str, Field(pattern=r"^[0-9]{1,4}[mhd]$")]
    metadata: Annotated[
        dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
        Field(max_length=16),
    ]
    output_expires_after: ExpiresAfter


class ListQuery(TypedDict, total=False):
    after: str
    limit: Annotated[int, Field(ge=1, le=MOST_FILES)]
    order: Literal["asc", "desc"]
    purpose: str


class Page(BaseModel, Generic[Item]):
    object: Literal["list"] = "list"
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool


class _CallerFiles:
    """The files and jobs of a request's caller. The methods block."""

    def __init__(self, request: Request) -> None:
        caller = caller_of(request)
        self.store: BatchStore = request.app.state.service.batches
        if (account := self.store.accounts().get(caller.key_name)) is None:
            raise ApiError(401, "Files and batch jobs need an API key.", code="invalid_api_key")
        self.account: Account = account
        self.owner = caller.identity

    def find_file(self, file_id: str) -> FileObject | None:
        stored = self.account.file(file_id)
        return stored.file if stored is not None and stored.owner == self.owner else None

    def file(self, file_id: str, param: str | None = None) -> FileObject:
        if (file := self.find_file(file_id)) is None:
            raise _missing("file", file_id, param)
        return file

    def find_job(self, job_id: str) -> StoredJob | None:
        if (job := self.account.job(job_id)) is None or job.owner != self.owner:
            return None
        if job.ending is None and (cancelled_at := self.account.cancelled_at(job_id)):
            job.batch.status, job.batch.cancelling_at = "cancelling", cancelled_at
        return job

    def job(self, job_id: str) -> StoredJob:
        if (job := self.find_job(job_id)) is None:
            raise _missing("batch", job_id)
        return job


@router.post("/v1/files", **described(None, FileObject))
async def upload_file(request: Request) -> Response:
    """Store a batch file. The body is a form with `file`, and `purpose` set to `batch`."""
    own, file_id = _CallerFiles(request), new_id("file-")
    with _storing():
        if len(await asyncio.to_thread(own.account.file_ids)) >= MOST_FILES:
            message = f"This key has {MOST_FILES} files, which is the limit. Delete some."
            raise ApiError(400, message, code="storage_full")
        await asyncio.to_thread(own.account.measure)
        with contextlib.ExitStack() as writing:
            content = writing.enter_context(own.account.writing_content(file_id))
            upload = Upload(content, own.account.charge)
            await upload.receive(request)
            file = _uploaded_file(file_id, upload)
            await asyncio.to_thread(writing.pop_all().close)  # It waits for the disk.
        await asyncio.to_thread(own.account.save_file, own.owner, file)
    note(request, id=file_id)
    return json_response(file)


@router.get("/v1/files", **described(None, Page[FileObject]))
async def list_files(request: Request) -> Response:
    """List the caller's files."""
    own, query = _CallerFiles(request), validate(ListQuery, request.query_params)

    def find(file_id: str) -> FileObject | None:
        file = own.find_file(file_id)
        return file if file and query.get("purpose", file.purpose) == file.purpose else None

    page = await asyncio.to_thread(_page, own.account.file_ids, find, query, MOST_FILES)
    return json_response(page)


@router.get("/v1/files/{file_id}", **described(None, FileObject))
async def retrieve_file(request: Request, file_id: str) -> Response:
    """Describe a file."""
    return json_response(await asyncio.to_thread(_CallerFiles(request).file, file_id))


@router.get("/v1/files/{file_id}/content", response_class=FileResponse)
async def download_file(request: Request, file_id: str) -> Response:
    """Download a file."""
    own = _CallerFiles(request)
    await asyncio.to_thread(own.file, file_id)
    # A browser must never show a caller's content as a page of this origin.
    headers = {"x-content-type-options": "nosniff", "content-disposition": "attachment"}
    content = own.account.content_of(file_id)
    return FileResponse(content, headers=headers, media_type="application/octet-stream")


@router.delete("/v1/files/{file_id}", **described(None, Json))
async def delete_file(request: Request, file_id: str) -> Response:
    """Delete a file."""
    own = _CallerFiles(request)
    await asyncio.to_thread(own.file, file_id)
    await asyncio.to_thread(own.account.remove_file, file_id)
    return json_response({"id": file_id, "object": "file", "deleted": True})


@router.post("/v1/batches", **described(BatchBody, BatchObject))
async def create_batch(request: Request) -> Response:
    """Start a batch job on an uploaded file. Its rows run at the lowest priority."""
    own, models = _CallerFiles(request), service_of(request).models
    fields, ignored = split_known(await read_object(request), BatchBody.__annotations__)
    body = validate(BatchBody, fields)
    if (endpoint := canonical_url(body["endpoint"])) not in ROUTES:
        raise BadRequestError.at("endpoint", f" must be one of {', '.join(ROUTES)}.")
    file = await asyncio.to_thread(own.file, body["input_file_id"], "input_file_id")
    if file.purpose != "batch":
        raise BadRequestError.at("input_file_id", " must be a file with the purpose batch.")
    await models.rescan()  # Rows do not pass the middleware that looks for new models.
    with _storing():
        reader = RowReader(own.account.content_of(file.id), file.filename)
        names = await asyncio.to_thread(_first_models, reader)
        batch = BatchObject(
            id=new_id("batch_"),
            endpoint=endpoint,
            model=next(filter(None, (served_name(models, name) for name in names)), None),
            input_file_id=file.id,
            completion_window=body.get("completion_window", "24h"),
            metadata=body.get("metadata"),
            created_at=now(),
        )
        seconds = _seconds(body.get("output_expires_after"))
        job = StoredJob(
            owner=own.owner,
            batch=batch,
            input_name=file.filename,
            output_seconds=seconds,
            default_model=served_name(models, None),
        )
        await asyncio.to_thread(own.account.add_job, job)
    own.store.changed.set()
    note(request, id=batch.id)
    return json_response(batch, report_ignored(request, ignored))


@router.get("/v1/batches", **described(None, Page[BatchObject]))
async def list_batches(request: Request) -> Response:
    """List the caller's batch jobs."""
    own, query = _CallerFiles(request), validate(ListQuery, request.query_params)

    def find(job_id: str) -> BatchObject | None:
        return None if (job := own.find_job(job_id)) is None else job.batch

    return json_response(await asyncio.to_thread(_page, own.account.job_ids, find, query, 20))


@router.get("/v1/batches/{batch_id}", **described(None, BatchObject))
async def retrieve_batch(request: Request, batch_id: str) -> Response:
    """Return the state and the progress of a batch job."""
    job = await asyncio.to_thread(_CallerFiles(request).job, batch_id)
    if job.ending is None and (missing := missing_models(service_of(request).models, job)):
        message = f"The job waits until a server has the model {missing[0]} again."
        job.batch.errors = BatchErrors.of("model_not_found", message)
    return json_response(job.batch)


@router.post("/v1/batches/{batch_id}/cancel", **described(None, BatchObject))
async def cancel_batch(request: Request, batch_id: str) -> Response:
    """Cancel a batch job. Its results so far become its output file."""
    own = _CallerFiles(request)
    job = await asyncio.to_thread(own.job, batch_id)
    if job.ending not in (None, "cancelled"):
        message = f"The job has {job.ending}, and cannot be cancelled."
        raise ApiError(409, message, code="batch_ended", headers={"x-should-retry": "false"})
    with _storing():
        await asyncio.to_thread(own.account.cancel, batch_id)
    own.store.changed.set()
    return json_response((await asyncio.to_thread(own.job, batch_id)).batch)


def _uploaded_file(file_id: str, upload: Upload) -> FileObject:
    if upload.filename is None:
        raise BadRequestError.at("file", " is missing from the form.")
    texts = {name: value.decode(errors="replace") for name, value in upload.fields}
    fields: Json = {"purpose": texts.get("purpose")}
    for name in ExpiresAfter.__annotations__:
        if (value := texts.get(f"expires_after[{name}]")) is not None:
            fields.setdefault("expires_after", {})[name] = value
    form = validate(UploadForm, fields)
    return FileObject(
        id=file_id,
        bytes=upload.size,
        created_at=now(),
        expires_at=now() + _seconds(form.get("expires_after")),
        filename=upload.filename,
        purpose=form["purpose"],
    )


def _seconds(expiry: ExpiresAfter | None) -> int:
    return KEPT_SECONDS if expiry is None else expiry["seconds"]


def _first_models(reader: RowReader) -> list[object]:
    """What the first rows name. A file that cannot be read fails its job, as in OpenAI's API."""
    with contextlib.suppress(BatchFileError):
        rows = itertools.islice(reader, _ROWS_SEARCHED_FOR_A_MODEL)
        return [row.body.get("model") for row in rows if not row.problem]
    return []


def _page(
    list_ids: Callable[[], Sequence[str]],
    find: Callable[[str], Item | None],
    query: ListQuery,
    usual_limit: int,
) -> Page[Item]:
    ids, after = list_ids(), query.get("after")
    if query.get("order") == "asc":
        ids = [one for one in ids if after is None or one > after]
    else:
        ids = [one for one in reversed(ids) if after is None or one < after]
    found = filter(None, map(find, ids))
    items = list(itertools.islice(found, query.get("limit", usual_limit)))
    return Page(
        data=items,
        first_id=items[0].id if items else None,
        last_id=items[-1].id if items else None,
        has_more=next(found, None) is not None,
    )


def _missing(kind: str, name: str, param: str | None = None) -> ApiError:
    message = f"The {kind} {name[:200]!r} is not stored for this caller."
    return ApiError(404, message, param=param, code=f"{kind}_not_found")


@contextlib.contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        logger.error("A batch file or job cannot be stored: %s", error)
        message = f"The server cannot write to its --batch-dir: {error.strerror}."
        raise ApiError(507, message, code="storage_failed") from error
