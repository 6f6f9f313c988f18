import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.namespaces import isolated
from tests.support.servers import running

# The server, with at most 2 GB of memory.
CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
from tokenmill.cli.main import main
main()
"""
# Made-up model names would end nearly every request at the 404, and a body of many made-up fields
# is almost never valid. So every other body is a valid request with one made-up field.
HOOKS = """
import itertools
import schemathesis

VALID = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    "/v1/completions": {"prompt": "a"},
    "/v1/responses": {"input": "a"},
}
calls = itertools.count()

@schemathesis.hook
def map_body(context, body):
    if not isinstance(body, dict):
        return body
    if isinstance(body.get("model"), str):
        body["model"] = None
    if context.operation.path in VALID and next(calls) % 2:
        return dict(list(body.items())[-1:]) | VALID[context.operation.path]
    return body
"""
MAIN_ROUTES = "^/(v1/(chat/completions|completions|responses|messages)|api/chat|completion)$"
SHORT = ["--phases", "fuzzing", "--max-examples", "3", "--include-path-regex", MAIN_ROUTES]
MANAGING_ROUTES = "^/(admin/|api/(pull|push|create|copy|delete|show|blobs|[a-z]+_serving))"


def fuzz(server, folder, *options):
    program = Path(sys.executable).with_name("schemathesis")
    command = [program, "run", f"{server.url}/openapi.json", "--checks", "not_a_server_error"]
    command += ["--seed", "1", "--suppress-health-check", "all", *options]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert result.returncode == 0, result.stdout[-6000:]
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    "extent",
    [
        pytest.param(SHORT, id="short"),
        pytest.param(["--max-examples", "40"], id="long", marks=pytest.mark.slow),
    ],
)
def test_schemathesis_finds_no_server_error(tiny, tmp_path, extent):
    flags = ["--max-single-sequence-length", 64, "--enable-debug", "--enable-tracing"]
    (tmp_path / "hooks.py").write_text(HOOKS)
    (tmp_path / "schemathesis.toml").write_text('hooks = "hooks.py"\n')
    with running([sys.executable, "-c", CAPPED, "serve", tiny, "--port", 0, *flags]) as server:
        fuzz(server, tmp_path, *extent)
        status = "" if extent is SHORT else "200"
        for path in ("chat/completions", "completions", "responses"):
            assert f"POST /v1/{path} {status}" in server.log
        assert re.search("POST /v1/.* 200", server.log)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_with_the_admin_key(tmp_path, monkeypatch):
    """These routes download and delete, so the server gets empty folders and no network."""
    folders = ["HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "MODELSCOPE_CACHE"]
    folders += ["TOKENMILL_HOME", "TOKENMILL_DATA_HOME", "OLLAMA_MODELS", "LLAMA_CACHE"]
    for name in folders:
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("TOKENMILL_DOWNLOAD_POLICY", "OFF")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, "-c", CAPPED, "serve", "--port", 0, "--admin-key", "root"]
    with isolated(), running(command) as server:
        options = ["--header", "Authorization: Bearer root", "--max-examples", "25"]
        fuzz(server, tmp_path, *options, "--include-path-regex", MANAGING_ROUTES)
        for path in ("/admin/deploy", "/api/pull", "/api/create", "/api/start_serving"):
            assert re.search(f"POST {path} (200|400|404)", server.log)
