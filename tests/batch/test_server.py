import json
import os
import time

import openai
import pytest

from tests.support.batches import as_jsonl, choices_of, download, ended, openai_line, start_job
from tests.support.checkpoints import HELLO
from tests.support.faults import wait_until
from tests.support.servers import bearer, key_tokens, running_server, server_in_thread
from tokenmill.contracts import limits
from tokenmill.server import batch_store, uploads
from tokenmill.server.batches.worker import BatchWorker

KEYS = {"ann": "key-of-ann", "bob": "key-of-bob"}
ENGINE = {"verbose": False}


def rows_of(count, max_tokens=2, model="tiny"):
    options = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 1, "model": model}
    return [openai_line(n, prompt=f"the dog {n % 7}", seed=n, **options) for n in range(count)]


def entry(model, **fields):
    return {"name": "tiny", "model": str(model), "engine": ENGINE, **fields}


def has_begun(client, job):
    return lambda: client.batches.retrieve(job.id).request_counts.completed > 0


@pytest.fixture(scope="module")
def server(tiny, family_folder, tmp_path_factory):
    entries = [entry(tiny), entry(family_folder("bert"), name="bert")]
    folder = tmp_path_factory.mktemp("jobs")
    with server_in_thread(entries, api_keys=KEYS, batch_dir=str(folder)) as server:
        server.ann, server.bob = (server.client.with_options(api_key=k) for k in KEYS.values())
        server.folder = folder
        yield server


def test_openais_client_runs_a_job_from_upload_to_download(server):
    client, options = server.ann, {"model": "tiny", "max_tokens": 3, "logprobs": True}
    url = "/v1/chat/completions"
    good = [openai_line(n, url, messages=HELLO, seed=n, **options) for n in (2, 0, 1)]
    bad = [
        "{broken",
        openai_line("elsewhere", "/v1/embeddings", input="a"),
        openai_line("unknown", url, messages=HELLO, model="other"),
        openai_line("streamed", url, messages=HELLO, stream=True, **options),
        good[0],
    ]
    before = key_tokens(server.http, bearer(KEYS["ann"]))["ann", "completion"]
    job = start_job(client, [*good, *bad], url, metadata={"run": "7"})
    assert (job.status, job.model, job.metadata) == ("validating", "tiny", {"run": "7"})
    job = ended(client, job.id)
    openai.types.Batch.model_validate(job.to_dict())
    assert job.status == "completed"
    assert job.request_counts.to_dict() == {"total": 8, "completed": 3, "failed": 5}
    spent = key_tokens(server.http, bearer(KEYS["ann"]))["ann", "completion"] - before
    assert job.usage.output_tokens == spent > 0
    replies = [client.chat.completions.create(messages=HELLO, seed=n, **options) for n in (2, 0, 1)]
    expected = [(n, reply.to_dict()["choices"]) for n, reply in zip("201", replies, strict=True)]
    assert choices_of(download(client, job.output_file_id)) == expected
    errors = download(client, job.error_file_id)
    statuses = [(one["error"]["line"], one["response"]["status_code"]) for one in errors]
    assert statuses == [(4, 400), (5, 400), (6, 404), (7, 400), (8, 400)]
    file = client.files.retrieve(job.output_file_id)
    openai.types.FileObject.model_validate(file.to_dict())
    assert file.bytes == len(client.files.content(file.id).content)
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(job.id)
    assert client.files.delete(file.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.files.content(file.id)


@pytest.mark.parametrize(
    ("endpoint", "name", "rows", "kind"),
    [
        ("/v1/embeddings", "a.csv", ["Text;Model", "a, b;bert"], "list"),
        (
            "/v1/responses",
            "a.jsonl",
            [openai_line(1, "/v1/responses", model="tiny", input="a", max_output_tokens=2)],
            "response",
        ),
    ],
)
def test_other_endpoints_and_plain_prompts(server, endpoint, name, rows, kind):
    job = ended(server.ann, start_job(server.ann, rows, endpoint, name).id)
    (result,) = download(server.ann, job.output_file_id)
    assert result["response"]["body"]["object"] == kind
    assert job.usage.input_tokens > 0


def test_a_file_that_cannot_be_read_fails_its_job(server):
    job = ended(server.ann, start_job(server.ann, ['[{"prompt": "a"}]']).id)
    assert (job.status, job.output_file_id) == ("failed", None)
    assert "not JSONL" in job.errors.data[0].message


def test_a_caller_sees_only_its_own(server):
    job = ended(server.ann, start_job(server.ann, rows_of(1)).id)
    for other in (server.bob, server.ann.with_options(default_headers={"x-tokenmill-caller": "x"})):
        assert job.id not in [one.id for one in other.batches.list()]
        assert job.input_file_id not in [one.id for one in other.files.list()]
        for call in (other.files.retrieve, other.files.content, other.files.delete):
            with pytest.raises(openai.NotFoundError):
                call(job.output_file_id)
        for call in (other.batches.retrieve, other.batches.cancel):
            with pytest.raises(openai.NotFoundError):
                call(job.id)
        with pytest.raises(openai.NotFoundError):
            other.batches.create(
                input_file_id=job.input_file_id, endpoint=job.endpoint, completion_window="24h"
            )
    assert server.http.get("/v1/files").status_code == 401
    assert server.http.post("/v1/files", files={"file": b"a"}).status_code == 401
    assert server.http.get("/v1/files/%00", headers=bearer(KEYS["ann"])).status_code == 404


def test_lists_have_pages(server):
    client = server.bob.with_options(default_headers={"x-tokenmill-caller": "lists"})
    ids = [client.files.create(file=b"a", purpose="batch").id for _ in range(5)]
    assert [file.id for file in client.files.list(limit=2)] == ids[::-1]
    assert [file.id for file in client.files.list(limit=2, order="asc")] == ids
    assert not client.files.list(purpose="batch_output").data


def test_other_requests_and_callers_pass_a_job_and_cancelling_keeps_its_results(server):
    long = start_job(server.ann, rows_of(3000, max_tokens=30))
    queued = start_job(server.ann, rows_of(1))
    wait_until(has_begun(server.ann, long), 60)
    server.bob.chat.completions.create(model="tiny", messages=HELLO, max_tokens=2)
    assert ended(server.bob, start_job(server.bob, rows_of(2)).id).status == "completed"
    server.ann.batches.cancel(queued.id)
    assert ended(server.ann, queued.id).status == "cancelled"
    assert server.ann.batches.retrieve(long.id).status == "in_progress"
    assert server.ann.batches.cancel(long.id).status in ("cancelling", "cancelled")
    long = ended(server.ann, long.id)
    assert long.status == "cancelled"
    assert (
        0 < len(download(server.ann, long.output_file_id)) == long.request_counts.completed < 3000
    )
    wait_until(lambda: server.engine("tiny")._slot.get().loop.open_requests == 0)
    wait_until(lambda: not list(server.folder.glob("*/work/*")))


def test_rows_have_a_low_priority_and_go_singly_beside_other_requests(server, monkeypatch):
    ended(server.ann, start_job(server.ann, rows_of(1)).id)
    loop, seen = server.engine("tiny")._slot.get().loop, []

    def submit(request, deliver, real=loop.submit):
        seen.append((request.priority, loop.open_requests))
        return real(request, deliver)

    monkeypatch.setattr(loop, "submit", submit)
    rows = rows_of(6, max_tokens=20)
    rows[0]["body"]["priority"] = -5
    monkeypatch.setattr(server.service.load, "in_progress_elsewhere", 1)
    ended(server.ann, start_job(server.ann, rows).id)
    assert seen == [(100, 0)] * 6


def test_uploads(server, monkeypatch):
    def upload(content=b"a", **form):
        files = {"file": ("a.jsonl", content)} if content else {"other": b"a"}
        data = {"purpose": "batch", **form}
        return server.http.post("/v1/files", files=files, data=data, headers=bearer(KEYS["bob"]))

    content = os.urandom(200_000)
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 100_000)
    monkeypatch.setattr(uploads, "MAX_FILE_BYTES", 200_000)
    assert server.bob.files.content(upload(content).json()["id"]).content == content
    stored = set(server.folder.glob("*/files/*"))
    assert upload(content + b"a").status_code == 413
    assert upload(purpose="fine-tune").json()["error"]["param"] == "purpose"
    assert upload(None).json()["error"]["param"] == "file"
    assert upload(note="a" * 70_000).status_code == 400
    form = bearer(KEYS["bob"]) | {"content-type": "multipart/form-data; boundary=x"}
    for body in (b"junk", b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\ncut'):
        assert server.http.post("/v1/files", content=body, headers=form).status_code == 400
    assert server.http.post("/v1/files", json={}, headers=bearer(KEYS["bob"])).status_code == 400
    assert set(server.folder.glob("*/files/*")) == stored


def test_each_keys_disk_use_is_bounded_and_expired_files_give_way(tiny, tmp_path, monkeypatch):
    settings = {"api_keys": KEYS, "batch_dir": str(tmp_path), "batch_storage": "100kB"}
    with server_in_thread([entry(tiny)], **settings) as server:
        ann, bob = (server.client.with_options(api_key=key) for key in KEYS.values())
        expiry = {"anchor": "created_at", "seconds": 3600}
        first = ann.files.create(file=b"a" * 60_000, purpose="batch", expires_after=expiry)
        with pytest.raises(openai.BadRequestError, match="--batch-storage"):
            ann.files.create(file=b"a" * 60_000, purpose="batch")
        job = ended(bob, start_job(bob, rows_of(150)).id)
        assert (job.status, job.errors.data[0].code) == ("failed", "storage_full")
        assert 0 < len(download(bob, job.output_file_id)) < 150
        monkeypatch.setattr(batch_store, "now", lambda: time.time() + 3601)
        ann.files.create(file=b"a" * 60_000, purpose="batch")
        assert not list(tmp_path.glob(f"*/files/{first.id}*"))


def test_rows_without_a_model_keep_theirs_when_the_server_gets_another(tiny, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BatchWorker, "start", lambda worker: None)
        with server_in_thread([entry(tiny)], batch_dir=str(tmp_path)) as server:
            job = start_job(server.client, rows_of(3, model=None))
    entries = [entry(tiny, name="other"), entry(tiny)]
    with server_in_thread(entries, batch_dir=str(tmp_path)) as server:
        job = ended(server.client, job.id)
        results = download(server.client, job.output_file_id)
    assert [one["response"]["body"]["model"] for one in results] == ["tiny"] * 3


def test_a_job_waits_for_its_key_and_model_and_never_mixes_two_models(tiny, tmp_path):
    def serving(model=None, **settings):
        return server_in_thread([model or entry(tiny)], batch_dir=str(tmp_path), **settings)

    with serving(api_key="none") as server:
        job = start_job(server.client, rows_of(3000, max_tokens=30))
        wait_until(has_begun(server.client, job), 60)
    (results,) = tmp_path.glob("*/work/*/results")
    saved = results.read_text()
    with serving(api_key="another") as server:
        other = server.client.with_options(api_key="another")
        ended(other, start_job(other, rows_of(1)).id)
    with serving(entry(tiny, name="other"), api_key="none") as server:
        ended(server.client, start_job(server.client, rows_of(1, model="other")).id)
        waiting = server.client.batches.retrieve(job.id)
        assert (waiting.status, waiting.errors.data[0].code) == ("in_progress", "model_not_found")
    assert results.read_text() == saved
    with serving(entry(tiny, defaults={"top_k": 2}), api_key="none") as server:
        job = ended(server.client, job.id)
        assert (job.status, job.errors.data[0].code) == ("failed", "model_changed")
        output = server.client.files.content(job.output_file_id).text
        assert sorted(output.splitlines()) == sorted(saved.splitlines())


@pytest.mark.parametrize("kills", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_job_outlives_a_killed_server(server, tiny, tmp_path, kills):
    rows = rows_of(80 * kills)
    flags = ("--served-model-name", "tiny", "--batch-dir", tmp_path)
    job, count = None, 0
    for _ in range(kills):
        with running_server(tiny, *flags, slowed=True) as doomed:  # It ends with SIGKILL.
            job = job or start_job(doomed.client, rows)
            wait_until(lambda at=count: _count_results(tmp_path) > at + 4, 120)
        count = _count_results(tmp_path)
    (results,) = tmp_path.glob("*/work/*/results")
    kept = results.read_text().split("\n")[:-1]
    assert len(kept) < len(rows)
    with server_in_thread([entry(tiny)], batch_dir=str(tmp_path)) as restarted:
        job = ended(restarted.client, job.id)
        output = download(restarted.client, job.output_file_id)
        assert restarted.client.files.content(job.input_file_id).text == as_jsonl(rows)
    unbroken = ended(server.ann, start_job(server.ann, rows).id)
    assert choices_of(output) == choices_of(download(server.ann, unbroken.output_file_id))
    assert all(json.loads(line) in output for line in kept)
    assert (job.request_counts, job.usage.total_tokens) == (
        unbroken.request_counts,
        unbroken.usage.total_tokens,
    )


def _count_results(folder):
    return sum(path.read_bytes().count(b"\n") for path in folder.glob("*/work/*/results"))
