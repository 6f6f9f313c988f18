"""Queueing, leaving, draining and failing, with a slowed model."""

import contextlib
import signal

import httpx
import openai
import pytest

from tests.support.faults import wait_until
from tests.support.servers import DIES_ON, HANGS_ON, running_server

TEXT = "/v1/completions"
LONG = {"prompt": [5], "max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def slow(tiny):
    flags = ["--max-num-sequence", 1, "--max-queue", 1, "--prefill-chunk-size", 8]
    with running_server(tiny, *flags, "--keep-alive-seconds", 0.1, slowed=True) as server:
        yield server


def wait_until_idle(server):
    for name in ("open_requests", "running_sequences", "waiting_sequences", "kv_cache_used_tokens"):
        wait_until(lambda name=name: server.metric(f"tokenmill_{name}") == 0)


def long_stream(server, tokens=1000):
    options = {"prompt": [5], "max_tokens": tokens, "extra_body": {"ignore_eos": True}}
    return server.client.completions.create(model="", stream=True, **options)


def test_a_full_queue_answers_429_and_a_waiting_stream_gets_keep_alives(slow):
    with long_stream(slow), slow.http.stream("POST", TEXT, json=LONG | {"stream": True}) as queued:
        lines = queued.iter_lines()
        assert next(lines) == ": keep-alive"
        refused = slow.http.post(TEXT, json=LONG)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error"]["code"] == "queue_full"
        assert slow.http.get("/health").status_code == 200
    wait_until_idle(slow)
    assert slow.metric("tokenmill_refused_requests_total") == 1


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "counter"),
    [
        (TEXT, LONG, "decode"),
        (TEXT, LONG | {"prompt": [5] * 1000}, "prefill"),
        ("/v1/responses", {"input": "a", "ignore_eos": True}, "decode"),
    ],
)
def test_a_client_that_leaves_is_cancelled(slow, streams, path, body, counter):
    name = f"tokenmill_{counter}_tokens_total"
    before = slow.metric(name)
    body = body | {"stream": streams, "cache_salt": str(streams)}
    with (
        contextlib.suppress(httpx.ReadTimeout),
        slow.http.stream("POST", path, json=body, timeout=0.5),
    ):
        wait_until(lambda: slow.metric(name) > before)
    wait_until_idle(slow)
    assert 0 < slow.metric(name) - before < 500


def test_sigterm_lets_short_requests_finish_and_ends_long_ones_with_an_error(tiny):
    with running_server(tiny, "--drain-seconds", 3, slowed=True) as server:
        short, long = long_stream(server, 20), long_stream(server)
        response = server.client.responses.create(
            model="", input="a", stream=True, extra_body={"ignore_eos": True}
        )
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        refused = server.http.post(TEXT, json=LONG)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shutting down"):
            list(long)
        events = []
        with pytest.raises(openai.APIError, match="shutting down"):
            events.extend(response)
        assert events[-1].response.status == "failed"
        assert server.process.wait(30) == 0


def test_an_idle_server_stops_without_waiting(tiny):
    with running_server(tiny, "--drain-seconds", 1000) as server:
        server.http.get("/health")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize("prompt", [DIES_ON, HANGS_ON], ids=["dies", "hangs"])
def test_a_failed_engine_fails_callers_and_health_and_exits(tiny, monkeypatch, prompt):
    monkeypatch.setenv("TOKENMILL_STALL_SECONDS", "2")
    with running_server(tiny, slowed=True) as server:
        bystander = long_stream(server)
        response = server.http.post(TEXT, json={"prompt": prompt})
        assert (response.status_code, response.json()["error"]["code"]) == (503, "engine_failed")
        assert "secret" not in response.text
        assert server.http.get("/health").status_code == 503
        with pytest.raises(openai.APIError, match="engine has failed"):
            list(bystander)
        assert server.process.wait(30) == 1
