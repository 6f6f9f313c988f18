import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import running

# The server, with at most 2 GB of memory.
CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
from tokenmill.cli.main import main
main()
"""
MAIN_ROUTES = "^/(v1/(chat/completions|completions|responses|messages)|api/chat|completion)$"
SHORT = ["--phases", "fuzzing", "--max-examples", "3", "--include-path-regex", MAIN_ROUTES]


@pytest.mark.parametrize(
    "extent",
    [
        pytest.param(SHORT, id="short"),
        pytest.param(["--max-examples", "40"], id="long", marks=pytest.mark.slow),
    ],
)
def test_schemathesis_finds_no_server_error(tiny, tmp_path, extent):
    flags = ["--max-single-sequence-length", 64, "--enable-debug", "--enable-tracing"]
    # Made-up model names would end nearly every request at the 404.
    (tmp_path / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def map_body(context, body):\n"
        "    if isinstance(body, dict) and isinstance(body.get('model'), str):\n"
        "        body['model'] = None\n"
        "    return body\n"
    )
    (tmp_path / "schemathesis.toml").write_text('hooks = "hooks.py"\n')
    with running([sys.executable, "-c", CAPPED, "serve", tiny, "--port", 0, *flags]) as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        options = ["--checks", "not_a_server_error", "--seed", "1", *extent]
        options += ["--suppress-health-check", "all"]
        result = subprocess.run([*command, *options], capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 0, result.stdout[-6000:]
        status = "" if extent is SHORT else "200"
        for path in ("chat/completions", "completions", "responses"):
            assert f"POST /v1/{path} {status}" in server.log
        assert re.search("POST /v1/.* 200", server.log)
        assert "Traceback" not in server.log
