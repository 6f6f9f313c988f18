"""A request that is held up or fails midway, in each dialect."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.checkpoints import HELLO
from tests.support.faults import Gate, wait_until
from tests.support.servers import server_in_thread

PLAIN = "/api/v1/default/m/run"
ROUTES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "a"},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": HELLO},
    "/api/chat": {"messages": HELLO},
}
ENDINGS = ("[DONE]", "response.completed", "message_stop", '"done": true')


@pytest.fixture(scope="module")
def local(tiny):
    entry = {"name": "m", "model": str(tiny), "preload": True, "defaults": {"min_tokens": 900}}
    with server_in_thread([entry]) as server:
        yield server


@pytest.fixture
def interrupted(local):
    """Sends a request, and aborts it once it is in the engine."""
    engine = local.engine("m")
    loop = engine._slot.get().loop

    def send(path, body):
        gate = Gate(engine)
        with ThreadPoolExecutor(1) as pool:
            sent = pool.submit(local.http.post, path, json=body)
            try:
                wait_until(lambda: loop.open_requests)
                loop.abort(next(iter(loop._submissions)))
            finally:
                gate.open()
            return sent.result()

    return send


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_an_aborted_reply_never_ends_as_if_whole(interrupted, path, streams):
    response = interrupted(path, ROUTES[path] | {"stream": streams})
    assert response.status_code == (200 if streams else 503)
    assert "aborted by a reset" in response.text.strip().splitlines()[-1]
    assert not any(ending in response.text for ending in ENDINGS)


def test_an_aborted_prediction_fails_and_its_stream_breaks(interrupted):
    assert interrupted(f"{PLAIN}/predict", {"prompt": "a"}).status_code == 503
    with pytest.raises(httpx.RemoteProtocolError):
        interrupted(f"{PLAIN}/stream", {"prompt": "a"})


def test_an_unexpected_fault_shows_nothing_of_itself(local, monkeypatch, caplog):
    def fail(*arguments):
        raise RuntimeError("a secret cause")

    monkeypatch.setattr("tokenmill.server.registry.jobs.tokenize", fail)
    response = local.http.post("/tokenize", json={"prompt": "a"})
    message = "The server met an unexpected fault. Its log has the cause."
    assert (response.status_code, response.json()["error"]["message"]) == (500, message)
    assert "a secret cause" in caplog.text


@pytest.mark.parametrize("path", ["/v1/completions", "/tokenize"])
def test_others_are_answered_while_a_prompt_is_tokenized(local, monkeypatch, path):
    tokenizer = type(local.engine("m")._slot.get().tokenizer)
    has_begun, may_end, encode = threading.Event(), threading.Event(), tokenizer.encode

    def held(*arguments, **options):
        has_begun.set()
        may_end.wait()
        return encode(*arguments, **options)

    monkeypatch.setattr(tokenizer, "encode", held)
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(local.http.post, path, json={"prompt": "a", "max_tokens": 1})
        try:
            assert has_begun.wait(30)
            assert local.http.get("/health").status_code == 200
        finally:
            may_end.set()
        assert sent.result().status_code == 200
