"""The client's keys and failures. `test_llm_inference.py` has its calls."""

import httpx
import pytest

from tests.support.servers import server_in_thread
from tokenmill import Client, ConfigError, ServerError
from tokenmill.client import calls


def test_a_key_is_read_as_the_server_reads_it(monkeypatch):
    key = "sésame\r\n"
    monkeypatch.setenv("TOKENMILL_API_KEY", key)
    with server_in_thread([], api_key=key) as server, Client(server.url) as client:
        assert client.status().models == []


def test_a_key_that_no_header_can_hold_is_not_shown():
    with pytest.raises(ConfigError, match="^The key must be one line of printable text.$"):
        Client(api_key="open\nsesame")


@pytest.mark.parametrize("text", ["<html>", "{}", "[]"])
@pytest.mark.parametrize("call", [calls.status(), calls.logs("a", 1)], ids=["status", "logs"])
def test_another_programs_answer_is_a_server_error(call, text):
    with pytest.raises(ServerError, match="is not a tokenmill server's"):
        call.answer_in(httpx.Response(200, text=text))
