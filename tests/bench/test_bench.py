import json
import random
import subprocess
import sys

import pytest

from tests.support.servers import running_server
from tokenmill import ConfigError
from tokenmill.bench.client import Outcome
from tokenmill.bench.prompts import sharegpt_prompts
from tokenmill.bench.report import summarize

RECORDS = [
    {"conversations": [{"from": "system", "value": "a"}, {"from": "human", "value": text}]}
    for text in ("Hello", "the dog", "z" * 2000)
]


@pytest.fixture(scope="module")
def server(tiny):
    with running_server(tiny) as server:
        yield server


def bench(url, *flags):
    command = [sys.executable, "-m", "tokenmill", "bench", url, *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_random_prompts_at_a_concurrency(server, tmp_path):
    sizes = ["--requests", 6, "--input-tokens", 9, "--output-tokens", 20, "--ignore-eos"]
    result = bench(server.url, *sizes, "--concurrency", 3, "-o", tmp_path / "run.json")
    assert "6 completed and 0 failed" in result.stdout
    summary = json.loads((tmp_path / "run.json").read_text())
    assert summary["output_tokens"] == 120
    assert f"{summary['between_tokens_ms']['p99']:.1f}" in result.stdout


def test_a_dataset_at_a_rate_reports_its_failures(server, tmp_path):
    (tmp_path / "data.json").write_text(json.dumps(RECORDS))
    flags = ["--dataset", tmp_path / "data.json", "--requests", 3, "--warmup", 0, "--rate", 50]
    result = bench(f"{server.url}/v1/", *flags, "--endpoint", "completions", "--json")
    summary = json.loads(result.stdout)
    assert (result.returncode, summary["completed"], summary["failed"]) == (1, 2, 1)
    assert "maximum context length" in next(iter(summary["errors"]))


def test_a_wrong_url_takes_one_line(server):
    (line,) = bench(f"{server.url}/elsewhere").stderr.splitlines()
    assert "names no model (404" in line


def test_json_lines_in_another_encoding(tmp_path):
    (tmp_path / "data").write_text("\r\n\r\n".join(map(json.dumps, RECORDS)), "utf-16")
    assert "the dog" in sharegpt_prompts(tmp_path / "data", 3, random.Random(0))
    with pytest.raises(ConfigError, match="has 3 conversations"):
        sharegpt_prompts(tmp_path / "data", 4, random.Random(0))


def test_the_figures():
    usage = {"prompt_tokens": 8, "completion_tokens": 3}
    outcomes = [
        Outcome(0, 2, [1, 1.25, 2], usage),
        Outcome(1, 4, [4], usage),
        Outcome(0, 1, [0.001], error="broken"),
    ]
    summary = summarize(outcomes)
    assert (summary["output_tokens_per_s"], summary["requests_per_s"]) == (1.5, 0.5)
    assert (summary["first_token_ms"]["p50"], summary["between_tokens_ms"]["max"]) == (2000, 750)
    assert summarize([Outcome(0, 1, [1])])["output_tokens_per_s"] is None
