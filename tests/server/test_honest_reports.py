"""Metrics, errors and replies that must describe what really happened."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.faults import core_of, wait_until
from tests.support.servers import bearer, server_in_thread
from tokenmill.server.registry import local

ADMIN = bearer("root")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def reranker():
    entry = {"name": "reranker", "model": RERANKER, "preload": True}
    with server_in_thread([entry]) as server:
        yield server


@pytest.fixture
def may_load(monkeypatch):
    """Loads wait until it is set."""
    event, warm_up = threading.Event(), local.warm_up

    async def held(engine):
        await asyncio.to_thread(event.wait, 60)
        await warm_up(engine)

    monkeypatch.setattr(local, "warm_up", held)
    return event


def states(server):
    return {model["name"]: model["state"] for model in server.http.get("/status").json()["models"]}


def test_texts_that_are_encoded_count_as_load(reranker, monkeypatch):
    executor, may_encode = core_of(reranker.engine("reranker"))._executor, threading.Event()
    encode = executor.encode

    def held(*arguments):
        may_encode.wait(60)
        return (yield from encode(*arguments))

    monkeypatch.setattr(executor, "encode", held)
    body = {"query": "a", "documents": ["word " * 96] * 30}
    totals = ("prefill_tokens_total", "time_to_first_token_seconds_count")
    before = [reranker.metric(f"tokenmill_{name}") for name in totals]
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(reranker.http.post, "/v1/rerank", json=body)
        try:
            wait_until(lambda: reranker.metric("tokenmill_running_sequences") > 0)
            waiting = reranker.metric("tokenmill_waiting_sequences")
            assert 0 < waiting == 30 - reranker.metric("tokenmill_running_sequences")
            assert reranker.metric("tokenmill_queued_tokens") == 100 * waiting
        finally:
            may_encode.set()
    assert reply.result().is_success
    after = [reranker.metric(f"tokenmill_{name}") for name in totals]
    assert after == [before[0] + 3000, before[1] + 1]
    assert reranker.metric("tokenmill_running_sequences") == 0


@pytest.mark.parametrize(
    ("query", "document", "param"),
    [(600, 5, "query"), (500, 20, "query"), (100_000, 5, "query"), (5, 600, "documents[1]")],
)
def test_the_longer_text_of_a_pair_is_blamed(reranker, query, document, param):
    body = {"query": "word " * query, "documents": ["a", "word " * document], "truncate": False}
    error = reranker.http.post("/v1/rerank", json=body).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", param)


def test_a_wait_for_a_load_counts_in_the_queue_and_the_latency(tiny, may_load):
    with server_in_thread([{"model": str(tiny)}]) as server, ThreadPoolExecutor() as pool:
        body = {"prompt": "a", "max_tokens": 1}
        reply = pool.submit(server.http.post, "/v1/completions", json=body)
        wait_until(lambda: server.metric("tokenmill_waiting_requests") == 1)
        time.sleep(0.3)
        may_load.set()
        assert reply.result().is_success
        assert server.metric("tokenmill_waiting_requests") == 0
        assert server.metric("tokenmill_time_to_first_token_seconds_sum") > 0.3
        assert server.metric("tokenmill_request_time_seconds_sum") > 0.3


def test_a_deploy_tries_every_model_and_outlasts_its_client(tiny, may_load):
    def file(*entries):
        models = ", ".join(f"{{name: {name}, model: {path}}}" for name, path in entries)
        return {"text": f"version: 1\nmodels: [{models}]"}

    with server_in_thread([], admin_key="root") as server:
        both = file(("one", tiny), ("two", tiny))
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/admin/deploy", json=both, headers=ADMIN, timeout=1)
        wait_until(lambda: server.metric("tokenmill_open_requests") == 0)
        may_load.set()
        wait_until(lambda: states(server) == {"one": "ready", "two": "ready"})

        mixed = file(("bad", tiny / "nothing"), ("three", tiny))
        reply = server.http.post("/admin/deploy", json=mixed, headers=ADMIN)
        outcome = reply.json()
        assert (reply.status_code, outcome["models"]) == (503, ["three"])
        assert outcome["failed"] == {"bad": outcome["error"]["message"]}
        assert "nothing" in outcome["failed"]["bad"]
