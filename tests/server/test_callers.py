"""What one caller leaves on a server is out of another's reach, and is counted under its key."""

import logging
import re

import pytest

from tests.api.test_kv_transfer import SECRET, prompt
from tests.support.clusters import write_file
from tests.support.commands import tokenmill
from tests.support.faults import wait_until
from tests.support.namespaces import isolated
from tests.support.servers import bearer, cached_tokens, client_from, key_tokens, server_in_thread
from tokenmill import ConfigError
from tokenmill.server.child_process import PopenServer
from tokenmill.server.settings import ServerSettings, TransferSettings, read_api_keys

KEYS = {"api_key": "single", "api_keys": {"ann": "first", "bob": "sesame"}, "admin_key": "root"}
ANN, BOB = bearer("first"), bearer("sesame")
TEXT = "A private question, of some length."
MESSAGES = [{"role": "user", "content": TEXT}]
ROUTES = {
    "/v1/completions": {"prompt": TEXT},
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/responses": {"input": TEXT},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 2},
    "/api/chat": {"messages": MESSAGES},
    "/api/generate": {"prompt": TEXT},
    "/api/v1/default/m/run/predict": {"prompt": TEXT},
    "/api/v1/default/m/run/stream": {"prompt": TEXT},
    "/api/v1/default/m/chat/completions": {"messages": MESSAGES},
    "/microserving/start_generate": {"prompt": TEXT, "begin": 0},
}


def serving(tiny, engine=None, **settings):
    entry = {"name": "m", "model": str(tiny), "threads": 1, "defaults": {"max_tokens": 2}}
    return server_in_thread([entry | {"engine": engine or {}}], **settings)


@pytest.fixture(scope="module")
def keyed(tiny):
    transfer = TransferSettings("127.0.0.1", 0, SECRET)
    with serving(tiny, **KEYS, transfer=transfer, enable_debug=True) as server:
        yield server


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_every_route_keeps_a_keys_prompts_and_counts_its_tokens(keyed, path, streams):
    def counted(name, headers):
        before = key_tokens(keyed.http, ANN)
        body = {"model": "m", "stream": streams, **ROUTES[path]}
        keyed.http.post(path, json=body, headers=headers).raise_for_status()
        added = key_tokens(keyed.http, ANN) - before
        assert {key for key, _ in added} == {name}
        assert 1 <= added[name, "completion"] <= 2
        return added[name, "prompt"], added[name, "cached"]

    keyed.http.post("/debug/reset_engine", headers=ANN).raise_for_status()
    length, cached = counted("ann", ANN)
    assert (length > 16, cached) == (True, 0)
    assert counted("bob", BOB) == (length, 0)
    assert counted("default", bearer("single")) == (length, 0)
    assert counted("admin", bearer("root")) == (length, 0)
    assert counted("ann", {"x-api-key": "first"}) == (length, length - 1)


def test_a_salt_or_a_header_divides_a_keys_cache_and_reaches_no_other(keyed):
    def cached(headers, **fields):
        return cached_tokens(keyed.http, prompt(1), headers, **fields)

    assert [cached(headers, cache_salt="s") for headers in (ANN, BOB, ANN)] == [0, 0, 99]
    users = [ANN | {"x-tokenmill-caller": name} for name in ("one", "two", "one")]
    assert [cached(headers) for headers in (ANN, *users)] == [0, 0, 0, 99]
    assert cached(BOB | {"x-tokenmill-caller": "one"}) == 0
    refusal = keyed.http.post("/v1/completions", json={"prompt": "a", "cache_salt": 1}, headers=ANN)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "cache_salt")


def test_a_reservation_matches_only_its_keys_prompts(keyed):
    def matched(headers):
        body = {"prompt": prompt(2), "end": -1}
        reply = keyed.http.post("/microserving/prep_recv", json=body, headers=headers).json()
        rest = {"prompt": prompt(2), "begin": -1}
        keyed.http.post("/microserving/start_generate", json=rest, headers=headers)
        return reply["prefix_matched_length"]

    cached_tokens(keyed.http, prompt(2), ANN)
    assert (matched(BOB), matched(ANN)) == (0, 99)


def test_a_prefill_server_keeps_the_keys_of_its_decoders_callers_apart(keyed, tiny):
    transfer = TransferSettings("127.0.0.1", 0, SECRET, keyed.url, "single", 30)

    def computed_for(headers):
        """The tokens that the prefill server computes, while the decoder's own cache is empty."""
        decoder.http.post("/debug/reset_engine", headers=ANN).raise_for_status()
        before = keyed.http.post("/debug/dump_engine_metrics", headers=ANN).json()
        cached_tokens(decoder.http, prompt(3), headers)
        after = keyed.http.post("/debug/dump_engine_metrics", headers=ANN).json()
        return after["prefill_tokens_sum"] - before["prefill_tokens_sum"]

    with serving(tiny, **KEYS, transfer=transfer, enable_debug=True) as decoder:
        first, second, again = map(computed_for, (ANN, BOB, ANN))
    assert first == second >= 99
    assert again < 16


def test_pages_on_disk_belong_to_the_key_and_not_to_its_name(tiny, tmp_path):
    engine = {"kv_cache_dir": str(tmp_path)}
    with serving(tiny, engine, api_keys={"ann": "first"}) as server:
        assert cached_tokens(server.http, prompt(), ANN) == 0
    with serving(tiny, engine, api_keys={"ann": "sesame", "renamed": "first"}) as server:
        assert cached_tokens(server.http, prompt(), BOB) == 0
        assert cached_tokens(server.http, prompt(), ANN) == 96


@pytest.mark.parametrize("path", ROUTES)
def test_one_of_several_keys_cannot_go_ahead_of_the_others(keyed, path):
    def status(priority, headers):
        fields = {"priority": priority}
        if path in ("/api/chat", "/api/generate"):
            fields = {"options": fields}
        body = {"model": "m", **ROUTES[path], **fields}
        return keyed.http.post(path, json=body, headers=headers).status_code

    assert [status(-1, ANN), status(1, ANN), status(-1, bearer("root"))] == [403, 200, 200]


def statuses_of_uses(http, response, headers=None):
    """Of every way to reach a stored response. The last deletes it."""
    path = f"/v1/responses/{response['id']}"
    reference = {"type": "item_reference", "id": response["output"][0]["id"]}
    following = {"input": "a", "previous_response_id": response["id"]}
    referring = {"input": [*MESSAGES, reference, *MESSAGES]}
    replies = [
        http.get(path, headers=headers),
        http.post("/v1/responses", json=following, headers=headers),
        http.post("/v1/responses", json=referring, headers=headers),
        http.delete(path, headers=headers),
    ]
    return {reply.status_code for reply in replies}


def test_a_stored_response_belongs_to_its_key(keyed):
    response = keyed.http.post("/v1/responses", json={"input": "a"}, headers=ANN).json()
    assert statuses_of_uses(keyed.http, response, BOB) == {404}
    assert statuses_of_uses(keyed.http, response, ANN) == {200}


@pytest.mark.parametrize("share", [[], ["prefix-cache"], ["responses"]])
def test_without_keys_each_address_has_its_own_unless_the_operator_shares(tiny, share):
    with serving(tiny, share=share) as server, client_from("127.0.0.2", server.url) as other:
        assert cached_tokens(server.http, prompt()) == 0
        shared = 99 if "prefix-cache" in share else 0
        assert cached_tokens(other, prompt()) == shared
        assert cached_tokens(server.http, prompt(), {"x-forwarded-for": "192.0.2.1"}) == shared
        assert cached_tokens(server.http, prompt(), bearer("unchecked")) == 99
        assert key_tokens(other)["none", "prompt"] == 400
        # Only a proxy on 127.0.0.1 may name another address.
        cached_tokens(server.http, prompt(1))
        assert cached_tokens(other, prompt(1), {"x-forwarded-for": "127.0.0.1"}) == shared
        response = server.http.post("/v1/responses", json={"input": "a"}).json()
        assert statuses_of_uses(other, response) == {200 if "responses" in share else 404}


def test_the_log_has_the_keys_name_and_the_tokens_of_every_prompt(keyed, caplog):
    caplog.set_level(logging.INFO, "tokenmill.server")
    body = {"prompt": ["one", "two"]}
    reply = keyed.http.post("/api/v1/default/m/run/predict", json=body, headers=BOB).json()
    wait_until(lambda: "run/predict" in caplog.text)
    assert f"key=bob prompt_tokens={reply[0]['num_input_tokens_batch']} " in caplog.text
    assert "sesame" not in caplog.text + keyed.http.get("/metrics", headers=BOB).text


def test_named_keys_alone_guard_the_server():
    with server_in_thread([], api_keys=read_api_keys("ann=first==,\n bob=sesame")) as server:
        for key, status in [("first==", 200), ("sesame", 200), ("ann", 401), ("first", 401)]:
            assert server.http.get("/v1/models", headers=bearer(key)).status_code == status
        assert server.http.get("/v1/models").status_code == 401


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--api-keys", "a=1,sesame"], "Entry 2 of --api-keys or TOKENMILL_API_KEYS must be"),
        (["--api-keys", "sesame=="], "must be NAME=KEY"),
        (["--api-keys", "a=sesame,a=2"], "repeats"),
        (["--api-keys", "a=sesame,b=sesame"], "repeats"),
        (["--api-keys", "admin=sesame"], "reserved name"),
        (["--api-keys", "a=sesame", "--admin-key", "sesame"], "must differ"),
        (["--share", "all"], "--share should be 'prefix-cache' or 'responses'"),
    ],
)
def test_bad_keys_are_refused_without_being_shown(flags, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as caught:
        tokenmill("serve", "absent", *flags)
    assert "sesame" not in str(caught.value)


def test_nothing_listens_beyond_loopback_without_a_key(tiny, tmp_path):
    commands = [
        ["serve", tiny, "--host", "0.0.0.0"],
        ["serve", tiny, "--host", "0.0.0.0", "--admin-key", "root"],
        ["router", tiny, "--router-host", "0.0.0.0"],
        ["router", tiny, "--endpoint-hosts", "127.0.0.1,0.0.0.0"],
        ["deploy", write_file(tmp_path, {"model": str(tiny)}), "--host", "0.0.0.0"],
    ]
    with isolated():
        for command in commands:
            with pytest.raises(ConfigError, match="--allow-no-key"):
                tokenmill(*command)
        # With the flag, the next check is what stops it.
        with pytest.raises(ConfigError, match="--lora takes"):
            tokenmill(*commands[0], "--allow-no-key", "--lora", "nameless")


def test_a_child_server_has_the_same_rule(tiny, monkeypatch):
    with pytest.raises(ConfigError, match="With no API key"):
        PopenServer(tiny, host="0.0.0.0")
    allowed = PopenServer(tiny, host="0.0.0.0", allow_no_key=True)
    monkeypatch.setenv("TOKENMILL_API_KEYS", "ann=first")
    assert PopenServer(tiny, host="0.0.0.0").base_url == allowed.base_url


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "llm.example"])
def test_any_other_host_needs_a_key_or_the_flag(host):
    with pytest.raises(ConfigError, match="With no API key"):
        ServerSettings(host)
    for way in ({"api_key": "a"}, {"api_keys": {"ann": "a"}}, {"allow_no_key": True}):
        assert ServerSettings(host, **way).host == host


@pytest.mark.parametrize("host", ["127.0.0.2", "::1", "localhost"])
def test_loopback_needs_no_key(host):
    assert ServerSettings(host).named_keys == {}
