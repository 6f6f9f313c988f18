import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import running_server


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(tiny, tmp_path):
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
    with running_server(tiny, *flags) as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        options = ["--checks", "not_a_server_error", "--max-examples", "40", "--seed", "1"]
        options += ["--suppress-health-check", "filter_too_much"]
        result = subprocess.run([*command, *options], capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 0, result.stdout[-6000:]
        for path in ("chat/completions", "completions", "responses"):
            assert f"POST /v1/{path} 200" in server.log
        assert "Traceback" not in server.log
