import hmac
import re

import psutil
import pytest
from starlette.datastructures import Headers

from tests.support.commands import tokenmill
from tests.support.servers import running_server, server_in_thread
from tokenmill import TokenmillError
from tokenmill.server.middleware import guards

KEY = {"Authorization": "Bearer sesame"}
PAGE = "https://app.example"


@pytest.fixture(scope="module")
def guarded(tiny):
    flags = [
        "--api-key",
        "sesame",
        "--admin-key",
        "root",
        "--allow-origins",
        f'["{PAGE}"]',
        "--allow-hosts",
        "llm.example",
    ]
    with running_server(tiny, *flags, "--enable-debug", "--enable-tracing") as server:
        yield server


def test_the_key_guards_every_route_but_health(guarded):
    paths = guarded.http.get("/openapi.json", headers=KEY).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert len(routes) > 12
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/models"), ("get", "/no")]:
        for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": b"Bearer \xe9"}):
            status = guarded.http.request(method, path, headers=headers).status_code
            assert status == (200 if path == "/health" else 401)
    assert guarded.client.with_options(api_key="sesame").models.list().data
    assert guarded.http.get("/v1/models", headers={"x-api-key": "sesame"}).status_code == 200
    assert guarded.http.post("/admin/load", json={}, headers=KEY).status_code == 401
    assert "sesame" not in guarded.log


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "[::1"}, 403),
        ({"Host": "LOCALHOST:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": PAGE}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "host.docker.internal:8000"}, 200),
        ({"Host": "llm.localhost"}, 200),
        ({"Host": "host.docker.internal.other.example"}, 403),
        ({"Host": "neighbour.local"}, 403),
        ({"Host": "other.example", "Origin": "http://localhost"}, 403),
        ({"Origin": "http://localhost.other.example"}, 403),
        ({"Origin": "http://127.0.0.1.other.example"}, 403),
        ({"Origin": "http://notlocalhost:3000"}, 403),
        ({"Origin": "chrome-extension://abc"}, 403),
        ({"Origin": "http://llm.internal:9", "Host": "llm.internal:8"}, 403),
        ({"Origin": "http://llm.internal:8", "Host": "llm.internal:8"}, 200),
    ],
)
def test_host_and_origin_by_default(server, headers, status):
    response = server.http.get("/v1/models", headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers
    for method in ("HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"):
        answered = server.http.request(method, "/tokenize", json={"prompt": "a"}, headers=headers)
        usual = 200 if method == "POST" else 405
        assert answered.status_code == (403 if status == 403 else usual)


@pytest.mark.parametrize(
    "origin",
    [
        *("http://localhost:3000", "https://127.0.0.1", "http://[::1]:5173"),
        *("app://obsidian.md", "tauri://localhost", "http://tauri.localhost", "file://"),
        "vscode-webview://1a2b",
    ],
)
def test_local_pages_and_apps_may_call_by_default(server, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    preflight = server.http.options("/tokenize", headers={"Origin": origin} | asked)
    response = server.http.post("/tokenize", json={"prompt": "a"}, headers={"Origin": origin})
    for one in (preflight, response):
        assert (one.status_code, one.headers["access-control-allow-origin"]) == (200, origin)
    assert "x-tokenmill-ignored" in response.headers["access-control-expose-headers"]


@pytest.mark.parametrize("setting", [{"allow_local_origins": False}, {"allow_credentials": True}])
def test_local_origins_can_be_refused_and_never_get_credentials(setting):
    listed, other = "http://localhost:3000", "http://localhost:3001"
    with server_in_thread([], allow_origins=[listed], **setting) as server:
        for origin in (other, "app://obsidian.md"):
            for method in ("GET", "OPTIONS"):
                refused = server.http.request(method, "/v1/models", headers={"Origin": origin})
                assert refused.status_code == 403
                assert "access-control-allow-origin" not in refused.headers
        assert server.http.get("/v1/models", headers={"Origin": server.url}).status_code == 200
        headers = server.http.get("/v1/models", headers={"Origin": listed}).headers
    assert headers["access-control-allow-origin"] == listed
    assert ("access-control-allow-credentials" in headers) == ("allow_credentials" in setting)


def test_it_listens_on_loopback_by_default(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


def test_a_key_is_compared_in_constant_time(monkeypatch):
    monkeypatch.setattr(hmac, "compare_digest", lambda given, key: (given, key) == (b"a", b"b"))
    assert guards._has_key(Headers({"x-api-key": "a"}), "b")
    assert not guards._has_key(Headers({"x-api-key": "b"}), "b")


def test_a_request_cannot_name_a_file(server, tiny):
    for path in ("/v1/completions", "/api/generate", "/api/show", "/tokenize"):
        assert server.http.post(path, json={"model": str(tiny), "prompt": "a"}).status_code == 404
    for path in (f"/describe/{tiny}", "/assets/..%2Froutes.py", "/assets/%2E%2E/routes.py"):
        assert server.http.get(path).status_code == 404


def test_configured_origins_and_hosts(guarded):
    preflight = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
    response = guarded.http.options("/v1/chat/completions", headers=preflight)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, PAGE)
    other = KEY | {"Origin": "https://other.example"}
    assert guarded.http.get("/v1/models", headers=other).status_code == 403
    assert guarded.http.get("/v1/models", headers=KEY | {"Host": "llm.example"}).status_code == 200


def test_debugging_routes(guarded):
    def post(path, **body):
        return guarded.http.post(path, json=body, headers=KEY).json()

    reply = post("/v1/completions", prompt="a", max_tokens=2, debug_config={"ignore_eos": True})
    assert reply["usage"]["extra"]["completion_tokens"] == 2
    assert post("/debug/dump_engine_metrics")["completion_tokens_sum"] == 2
    post("/debug/reset_engine")
    assert post("/debug/dump_engine_metrics")["completion_tokens_sum"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--overrides", "window=3"], "'window=3' is not key=value with one of"),
        (["--overrides", "max_num_sequence=many"], "max_num_sequence should be a valid integer"),
        (["--overrides", "max_num_sequence=2", "--max-num-sequence", "3"], "given twice"),
        (["--speculative-mode", "unheard-of"], "--speculative-mode should be"),
        (["--api-key", ""], "--api-key is empty"),
        (["--api-key", "a", "--admin-key", "a"], "must differ"),
        (["--memory-budget", "20MB"], "without a model"),
        (["--allow-origins", "[1]"], "must be a list of strings"),
        (["--port", "taken"], "Cannot listen on 127.0.0.1 port"),
    ],
)
def test_bad_flags_take_one_line(tiny, server, flags, message):
    flags = [server.url.rpartition(":")[2] if flag == "taken" else flag for flag in flags]
    with pytest.raises(TokenmillError, match=re.escape(message)) as caught:
        tokenmill("serve", tiny, "--port", "0", *flags)
    assert "\n" not in str(caught.value)
