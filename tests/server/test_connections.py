"""Clients that are silent, drip, or stop reading, against the server and the router."""

import contextlib
import json
import select
import signal
import socket
import sys
import time
from urllib.parse import urlsplit

import httpx
import pytest

from tests.support.faults import wait_until
from tests.support.servers import bearer, running, server_in_thread
from tokenmill.server.batch_store import Account

TEXT = "/v1/completions"
ADMIN = bearer("admin")
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
# The real command with 64 descriptors. Small buffers let a short reply stall.
LIMITED = """
import resource, socket
from tokenmill.cli.main import main
from tokenmill.server import bounded_server, runner

def bind(*address, real_bind=runner.bind):
    listener = real_bind(*address)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
    return listener

runner.bind = bind
bounded_server._SECONDS_WHEN_FULL[bounded_server.Awaited.BODY] = 1
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
main()
"""


def limited(*arguments):
    return running([sys.executable, "-c", LIMITED, *arguments])


@pytest.fixture(scope="module")
def strict(tiny):
    flags = ["--served-model-name", "tiny", "--admin-key", "admin", "--client-timeout-seconds", 1]
    with limited("serve", tiny, "--port", 0, *flags) as server:
        yield server
        assert "Traceback" not in server.log
        assert "socket.send()" not in server.log


@pytest.fixture(scope="module")
def patient(tiny):
    """No client reaches its timeout, so only the want of room closes a connection."""
    with limited("serve", tiny, "--port", 0, "--client-timeout-seconds", 1000) as server:
        yield server


@pytest.fixture
def connect():
    with contextlib.ExitStack() as clients:

        def connect(server, sent=b""):
            client = clients.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
            client.settimeout(30)
            client.connect(("127.0.0.1", urlsplit(server.url).port))
            client.sendall(sent)
            return client

        yield connect


def head(length, path=TEXT):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def long_request(streams=True):
    fields = {"prompt": [5], "max_tokens": 200, "ignore_eos": True, "logprobs": 20}
    body = json.dumps(fields | {"stream": streams}).encode()
    return head(len(body)) + body


def read_to_end(client):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := client.recv(1 << 16):
            received += piece
    return received


def was_reset(client):
    return client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0


def test_silent_and_dripping_clients_are_disconnected(strict, connect):
    silent = connect(strict)
    answered = connect(strict, HEALTH)
    refused = connect(strict, head(1 << 30))
    assert answered.recv(4096).startswith(b"HTTP/1.1 200")
    assert refused.recv(4096).startswith(b"HTTP/1.1 413")
    in_head = connect(strict, b"GET /health HTTP/1.1\r\nHost: ")
    in_body = connect(strict, head(10_000, "/v1/messages"))
    dripping = {in_head: b"a", in_body: b" ", answered: b"\r\n", refused: b"a"}
    received = dict.fromkeys(dripping, b"")

    def drip_until_closed():
        for client in select.select(list(dripping), [], [], 0.1)[0]:
            with contextlib.suppress(ConnectionError):
                received[client] += client.recv(4096)
        for client, drop in list(dripping.items()):
            try:
                client.send(drop)
            except ConnectionError:
                del dripping[client]
        return not dripping

    wait_until(drip_until_closed)
    assert read_to_end(silent) == b""
    assert received[in_head].startswith(b"HTTP/1.1 408")
    status, _, body = received[in_body].partition(b"\r\n\r\n")
    assert status.startswith(b"HTTP/1.1 408")
    assert json.loads(body)["type"] == "error"  # Anthropic's shape.
    wait_until(lambda: strict.metric("tokenmill_open_requests") == 0)


def test_slow_clients_that_keep_going_outlast_the_timeout(strict, connect):
    body = b'{"prompt": [5], "max_tokens": 1}'
    idle, sender = connect(strict, HEALTH), connect(strict, head(25 * 8192 + len(body)))
    reader, received = connect(strict, long_request()), b""
    for _ in range(25):
        sender.sendall(b" " * 8192)
        received += reader.recv(2048)
        received += reader.recv(2048)
        time.sleep(0.1)
    sender.sendall(body)
    assert sender.recv(4096).startswith(b"HTTP/1.1 200")
    while b"[DONE]" not in received:
        piece = reader.recv(1 << 16)
        assert piece
        received += piece
    idle.sendall(HEALTH.replace(b"Host", b"Connection: close\r\nHost"))
    assert read_to_end(idle).count(b"HTTP/1.1 200") == 2


@pytest.mark.slow
def test_the_servers_own_delay_does_not_count_against_an_upload(connect, monkeypatch):
    def measure(account, real_measure=Account.measure):
        time.sleep(3.5)
        real_measure(account)

    monkeypatch.setattr(Account, "measure", measure)
    row = {"custom_id": "a", "method": "POST", "url": TEXT, "body": {"prompt": "a"}}
    files = {"file": ("rows.jsonl", json.dumps(row).encode())}
    form = httpx.Request("POST", "/", data={"purpose": "batch"}, files=files)
    fields = f"Expect: 100-continue\r\nContent-Type: {form.headers['content-type']}\r\nHost"
    with server_in_thread([], client_timeout_seconds=3) as server:
        sent = head(len(form.read()), "/v1/files").replace(b"Host", fields.encode())
        client = connect(server, sent)
        assert client.recv(4096).startswith(b"HTTP/1.1 100")
        time.sleep(0.7)
        client.sendall(form.content)
        assert client.recv(4096).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("after", [b"", HEALTH], ids=["alone", "pipelined"])
def test_an_unread_stream_gives_up_its_place_and_its_model(strict, connect, after):
    client = connect(strict, long_request() + after)
    assert client.recv(12) == b"HTTP/1.1 200"
    strict.http.post("/admin/unload", json={"model": "tiny"}, headers=ADMIN).raise_for_status()
    wait_until(lambda: strict.metric("tokenmill_open_requests") == 0)
    wait_until(lambda: was_reset(client))
    assert "did not read its reply in time" in strict.log


def test_an_unread_whole_reply_is_dropped(strict, connect):
    client = connect(strict, long_request(streams=False))
    wait_until(lambda: was_reset(client))


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        b"GET /health HTTP/1.1\r\nHost: ",
        b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nA: ",
    ],
    ids=["path", "header", "trailer"],
)
def test_a_head_is_bounded(patient, connect, start):
    assert read_to_end(connect(patient, start + b"a" * 70_000)).startswith(b"HTTP/1.1 431")
    assert patient.http.get("/health", headers={"Cookie": "a" * 60_000}).status_code == 200


def test_pipelining_is_bounded(patient, connect):
    last = HEALTH.replace(b"Host", b"Connection: close\r\nHost")
    assert read_to_end(connect(patient, HEALTH * 63 + last)).count(b"HTTP/1.1 200") == 64
    assert read_to_end(connect(patient, HEALTH * 500)).count(b"HTTP/1.1 200") < 500


def check_a_crowd_keeps_no_one_out(server, connect, sent):
    lines = server.log.count("\n")
    crowd = [connect(server, sent) for _ in range(100)]
    assert connect(server, HEALTH).recv(12) == b"HTTP/1.1 200"
    assert read_to_end(crowd[0])[:12] in (b"", b"HTTP/1.1 200", b"HTTP/1.1 408")
    assert server.log.count("\n") - lines <= 3


@pytest.mark.parametrize("sent", [b"", b"GET /he", HEALTH], ids=["silent", "in a head", "idle"])
def test_more_connections_than_descriptors(patient, connect, sent):
    check_a_crowd_keeps_no_one_out(patient, connect, sent)
    assert patient.http.post(TEXT, json={"prompt": [5], "max_tokens": 1}).status_code == 200


def test_a_burst_beyond_the_descriptors_is_answered_in_full(patient, connect):
    clients = [connect(patient, HEALTH) for _ in range(100)]
    assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}


def test_stalled_bodies_cannot_keep_the_queue_full(patient, connect):
    assert "limit of 64 open files" in patient.log
    clients = [connect(patient, head(100)) for _ in range(64)]
    assert connect(patient, HEALTH).recv(12) == b"HTTP/1.1 200"
    assert clients[0].recv(12) == b"HTTP/1.1 408"
    assert patient.metric("tokenmill_refused_requests_total") > 0
    body = {"prompt": [5], "max_tokens": 1}
    wait_until(lambda: patient.http.post(TEXT, json=body).status_code == 200)


def test_a_clients_text_cannot_forge_a_line_of_the_log(patient):
    unenforceable = {"type": "array", "uniqueItems": True, "contains": {"type": "string"}}
    parameters = {"type": "object", "properties": {"MARK\r\nX\x1b[31m\u2028": unenforceable}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    body = {"messages": [{"role": "user", "content": "a"}], "tools": [tool], "max_tokens": 1}
    patient.http.post("/v1/chat/completions", json=body | {"tool_choice": "required"})
    assert r"MARK\r\nX\x1b[31m\u2028" in patient.log


@pytest.mark.slow
def test_a_stalled_stream_does_not_spoil_a_shutdown(tiny, connect):
    with limited("serve", tiny, "--port", 0, "--drain-seconds", 1) as server:
        assert connect(server, long_request()).recv(12) == b"HTTP/1.1 200"
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_the_router_has_the_same_bounds(tiny, connect):
    flags = ["--router-mode", "round-robin", "--endpoint-ports", 0, "--client-timeout-seconds", 2]
    with limited("router", tiny, "--router-port", 0, *flags) as router:
        check_a_crowd_keeps_no_one_out(router, connect, b"")
        client = connect(router, long_request())
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: was_reset(client))
        assert "Traceback" not in router.log
