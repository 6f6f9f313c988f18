"""The client's keys and failures. `test_llm_inference.py` has its calls."""

import asyncio
import inspect

import httpx
import pytest

from tests.support.servers import server_in_thread
from tokenmill import AsyncClient, Client, ConfigError, ServerError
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


@pytest.mark.parametrize("api_key", [None, "user"])
@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_the_admin_key_goes_with_admin_calls_only(kind, api_key, monkeypatch):
    sent = {}

    def record(request):
        sent[request.url.path] = request.headers.get("authorization")
        return httpx.Response(500)

    async def finish(result):
        if inspect.isgenerator(result):
            next(result)
        await (anext(result) if inspect.isasyncgen(result) else result)

    monkeypatch.setenv("TOKENMILL_ADMIN_KEY", "root")
    monkeypatch.setenv("TOKENMILL_API_KEY", api_key or "")
    client = kind()
    client._http._mounts, client._http._transport = {}, httpx.MockTransport(record)
    for method, *arguments in [
        ("status",),
        ("predict", "a", "Hi"),
        ("stream", "a", "Hi"),
        ("deploy", {"model": "a"}),
        ("stop", "b"),
        ("logs", "a"),
    ]:
        with pytest.raises(ServerError, match="answered 500"):
            asyncio.run(finish(getattr(client, method)(*arguments)))
    usual = ["/status", "/api/v1/default/a/run/predict", "/api/v1/default/a/run/stream"]
    admin = ["/admin/models/a", "/admin/models/b", "/admin/logs/a"]
    expected = dict.fromkeys(usual, api_key and f"Bearer {api_key}")
    assert sent == expected | dict.fromkeys(admin, "Bearer root")


def test_a_failed_connection_does_not_show_the_urls_password():
    url = httpx.URL("http://me:sesame@127.0.0.1:1")
    with pytest.raises(ServerError, match="to http://127.0.0.1:1 failed"), calls.reaching(url):
        raise httpx.ConnectError("refused")
