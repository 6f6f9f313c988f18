"""Batch jobs that a release left half done. The samples are never changed."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.batches import download, ended, parse_lines
from tests.support.commands import tokenmill
from tests.support.servers import bearer, server_in_thread
from tokenmill import ConfigError
from tokenmill.server import batch_store

SAMPLES = Path(__file__).parent / "samples"
MODEL = str(SAMPLES / "converted-v1.gguf")
IDS = ["a", "b", "c", "d"]
KEY = bearer("none")


@pytest.fixture
def data(tmp_path, monkeypatch):
    folder = shutil.copytree(SAMPLES / "batch-v1", tmp_path / "data", copy_function=shutil.copy)
    monkeypatch.setenv("TOKENMILL_DATA_HOME", str(folder))
    return folder


def test_a_job_of_the_command_goes_on(data):
    output = data / "results.jsonl"
    saved = parse_lines(output.read_text())
    command = ["batch", data / "rows.jsonl", "-o", output, "-m", MODEL, "--device", "cpu"]
    with pytest.raises(
        ConfigError, match=r"What differs: --options max_tokens \(2 then, 3 now\)\."
    ):
        tokenmill(*command, "--system", "Be brief", "--max-tokens", 3)
    tokenmill(*command, "--system", "Be brief", "--max-tokens", 2)
    results = parse_lines(output.read_text())
    assert [result["custom_id"] for result in results] == IDS
    assert results[:2] == saved


def test_a_servers_files_and_jobs_open_and_go_on(data, monkeypatch):
    records = {
        path.stem: json.loads(path.read_text()) for path in data.glob("batch/server/*/*/*.json")
    }
    (work,) = data.glob("batch/server/*/work/*")
    saved = parse_lines((work / "results").read_text())
    monkeypatch.setattr(batch_store, "now", lambda: records[work.name]["batch"]["created_at"])
    entry = {"name": "sample", "model": MODEL, "device": "cpu", "defaults": {"max_tokens": 2}}
    with server_in_thread([entry], api_key="none") as server:
        for name, record in records.items():
            if "file" in record:
                assert server.http.get(f"/v1/files/{name}", headers=KEY).json() == record["file"]
                assert len(server.client.files.content(name).content) == record["file"]["bytes"]
            elif name != work.name:
                assert server.http.get(f"/v1/batches/{name}", headers=KEY).json() == record["batch"]
        results = download(server.client, ended(server.client, work.name).output_file_id)
    assert [result["custom_id"] for result in results] == IDS
    assert results[:2] == saved


def test_a_job_of_a_later_version_is_left_untouched(data):
    (work,) = data.glob("batch/server/*/work/*")
    record = work.parents[1] / "jobs" / f"{work.name}.json"
    record.write_text(later := json.dumps(json.loads(record.read_text()) | {"version": 2}))
    account = batch_store.Account(work.parents[1])
    account.remove_expired()
    assert account.job(work.name) is None
    assert (record.read_text(), (work / "results").exists()) == (later, True)
