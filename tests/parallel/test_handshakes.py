"""Strangers at the port where a leader waits for its ranks."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from tokenmill.parallel import handshakes
from tokenmill.parallel.launch import Launcher, Started, connect_to_leader, host_and_port

TOKEN = "a token of some length"


def test_silent_strangers_do_not_hold_up_a_rank(monkeypatch, caplog):
    monkeypatch.setattr(handshakes, "most_unauthenticated", lambda: 8)
    monkeypatch.setattr("tokenmill.parallel.launch.SECONDS_TO_JOIN", 30)
    with contextlib.ExitStack() as cleanup, ThreadPoolExecutor(1) as pool:
        ranks = []

        def start(address, token, count):
            for _ in range(20):
                cleanup.enter_context(socket.create_connection(host_and_port(address)))
            ranks.append(pool.submit(connect_to_leader, address, token, 0))
            return Started()

        joined = Launcher("127.0.0.1:0", TOKEN, start).take(1)
        cleanup.callback(joined.close)
        cleanup.callback(ranks[0].result().close)
        joined.links[0].send("hello")
        assert ranks[0].result().receive() == "hello"
    assert len(caplog.records) <= 1


def test_a_dripping_stranger_is_turned_away(monkeypatch):
    monkeypatch.setattr(handshakes, "HANDSHAKE_SECONDS", 0.1)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        handshakes.Handshakes(listener, TOKEN) as waiting,
        socket.create_connection(listener.getsockname()) as stranger,
    ):
        sent = 0
        with contextlib.suppress(ConnectionError):
            while sent < 60:
                sent += stranger.send(b"a")
                assert waiting.next_rank() is None
                time.sleep(0.01)
        assert sent < 60
