"""Prefill and decode in separate servers: /microserving, --prefill-url and `tokenmill router`."""

import json
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from tests.api.test_kv_transfer import SECRET, prompt
from tests.api.test_lora import make_adapter
from tests.support.commands import tokenmill
from tests.support.faults import wait_until
from tests.support.servers import (
    Clients,
    cached_tokens,
    client_from,
    running,
    running_server,
    server_in_thread,
)
from tokenmill import ConfigError
from tokenmill.kv_transfer import microserving, worker
from tokenmill.server.endpoints import EndpointSpec, endpoint_entries
from tokenmill.server.settings import TransferSettings

GREEDY = {"max_tokens": 6, "temperature": 0, "logprobs": 1}
# The other fields of the bodies that MLC LLM's router sends.
MLC_FIELDS = {
    **dict.fromkeys(["model", "logit_bias", "seed", "stop", "stream_options", "response_format"]),
    "best_of": 1,
    "echo": False,
    "n": 1,
    "stream": False,
    "user": "cmpl-1",
    "debug_config": {
        "ignore_eos": False,
        "pinned_system_prompt": False,
        "special_request": None,
        "grammar_execution_mode": "jump_forward",
        "disagg_config": None,
    },
}
LISTENING = ("--kv-transfer-address", "127.0.0.1:0", "--threads", 1)


def choices(server, tokens, **fields):
    reply = server.http.post("/v1/completions", json={"prompt": tokens, **GREEDY, **fields})
    return reply.raise_for_status().json()["choices"]


def post(server, route, tokens, **fields):
    body = {"prompt": tokens, **GREEDY, **MLC_FIELDS, **fields}
    return server.http.post(f"/microserving/{route}", json=body)


def counts(server):
    return server.metric("remote_prefills_sum"), server.metric("remote_prefill_failures_sum")


def wait_until_nothing_is_held(server):
    levels = ("reserved_pages", "kv_cache_used_tokens", "running_sequences", "waiting_sequences")
    wait_until(lambda: not any(map(server.metric, levels)))


@pytest.fixture(scope="module")
def shared_servers(family_folder, tmp_path_factory):
    base, adapter = family_folder("llama"), tmp_path_factory.mktemp("adapter")
    make_adapter(base, adapter)
    entry = {"name": "base", "model": str(base), "threads": 1, "lora": {"tuned": str(adapter)}}
    entries = [entry | {"preload": True}]
    settings = {"transfer": TransferSettings("127.0.0.1", 0, SECRET), "enable_debug": True}
    with (
        server_in_thread(entries, **settings) as prefiller,
        server_in_thread(entries, **settings) as decoder,
    ):
        yield prefiller, decoder


@pytest.fixture
def servers(shared_servers):
    for server in shared_servers:
        server.http.post("/debug/reset_engine").raise_for_status()
    yield shared_servers
    for server in shared_servers:
        wait_until_nothing_is_held(server)


def transfer(servers, tokens, end, **fields):
    """The first two of a router's three calls. Returns the matched length."""
    prefiller, decoder = servers
    answer = post(decoder, "prep_recv", tokens, end=end, **fields).raise_for_status().json()
    begin, ticket = answer["prefix_matched_length"], answer["kv_append_metadata"]
    sending = {"begin": begin, "end": end, "kv_addr_info": ticket, "recv_rank": 1}
    assert post(prefiller, "remote_send", tokens, **sending, **fields).json() == {}
    return begin


@pytest.mark.parametrize(("end", "model"), [(-1, None), (99, "tuned"), (70, "base")])
def test_the_three_calls_give_the_usual_completion(servers, end, model):
    prefiller, decoder = servers
    assert transfer(servers, prompt(), end, model=model) == 0
    reply = post(decoder, "start_generate", prompt(), begin=end % 100, model=model).json()
    assert reply["choices"] == choices(prefiller, prompt(), model=model, cache_salt="cold")
    assert (counts(decoder), decoder.metric("prefill_tokens_sum")) == ((1, 0), 100 - end % 100)

    longer = prompt() + prompt(1, 40)
    assert transfer(servers, longer, -1, model=model, stream=True) == 100
    events = post(decoder, "start_generate", longer, begin=-1, model=model, stream=True).text
    *chunks, last = re.findall("data: (.*)\n\n", events)
    text = "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)
    assert (text, last) == (choices(prefiller, longer, model=model)[0]["text"], "[DONE]")


def test_prompts_of_which_nothing_needs_sending(servers):
    prefiller, decoder = servers
    for tokens, fields in [([5], {}), ("A text.", {}), ("A text.", {}), (prompt(), {"echo": True})]:
        transfer(servers, tokens, -1, **fields)
        reply = post(decoder, "start_generate", tokens, begin=-1, **fields).json()
        assert reply["choices"] == choices(prefiller, tokens, **fields)
    assert counts(decoder) == (1, 0)


def test_a_skipped_call_is_made_up_for_and_counted(servers):
    prefiller, decoder = servers
    post(decoder, "prep_recv", prompt(0), end=-1).raise_for_status()
    for tokens in (prompt(0), prompt(1)):
        reply = post(decoder, "start_generate", tokens, begin=-1).json()
        assert reply["choices"] == choices(prefiller, tokens)
    assert counts(decoder) == (0, 2)


def test_room_that_no_request_takes_is_given_back(servers, monkeypatch):
    prefiller, decoder = servers
    monkeypatch.setattr(microserving, "SECONDS_TO_START", 0)
    transfer(servers, prompt(), -1)
    wait_until_nothing_is_held(decoder)
    monkeypatch.setattr(worker, "SECONDS_TO_CONNECT", 0)
    longer = prompt() + prompt(1)
    ticket = post(decoder, "prep_recv", longer, end=-1).json()["kv_append_metadata"]
    wait_until_nothing_is_held(decoder)
    late = post(prefiller, "remote_send", longer, begin=0, end=-1, kv_addr_info=ticket)
    assert (late.status_code, late.json()["error"]["code"]) == (502, "transfer_failed")


def test_bad_calls_name_their_field(servers, monkeypatch):
    prefiller, decoder = servers
    ticket = post(decoder, "prep_recv", prompt(), end=-1).json()["kv_append_metadata"]
    sending = {"begin": 0, "end": 99, "kv_addr_info": ticket}
    for server, route, tokens, fields, param in [
        (decoder, "prep_recv", prompt(), {}, "end"),
        (decoder, "prep_recv", prompt(), {"end": 100}, "end"),
        (decoder, "prep_recv", prompt(), {"end": -101}, "end"),
        (decoder, "prep_recv", prompt(), {"end": "1"}, "end"),
        (decoder, "prep_recv", [prompt(), prompt()], {"end": -1}, "prompt"),
        (decoder, "prep_recv", [10**6, 1], {"end": -1}, "prompt"),
        (decoder, "start_generate", prompt(), {}, "begin"),
        (decoder, "start_generate", prompt(), {"begin": 100, "stream": True}, "begin"),
        (prefiller, "remote_send", prompt(1), sending, "prompt"),
        (prefiller, "remote_send", prompt(), sending | {"end": 98}, "end"),
        (prefiller, "remote_send", prompt(), sending | {"begin": 1}, "begin"),
        (
            prefiller,
            "remote_send",
            prompt(),
            sending | {"kv_addr_info": ticket[1:]},
            "kv_addr_info",
        ),
    ]:
        reply = post(server, route, tokens, **fields)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), fields
    monkeypatch.setattr(microserving, "_MOST_PREPARED", 1)
    assert "waiting for start_generate" in post(decoder, "prep_recv", [5, 6], end=-1).text
    post(decoder, "start_generate", prompt(), begin=-1).raise_for_status()
    assert "/microserving/prep_recv" in decoder.http.get("/openapi.json").json()["paths"]


def test_a_replaced_model_keeps_the_port_and_a_second_one_is_refused(servers, family_folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        settings = TransferSettings("127.0.0.1", probe.getsockname()[1], SECRET)
    entry = servers[0].entries["base"].model_dump(include={"model", "threads", "lora"})
    first = {"name": "base", "model": str(family_folder("llama")), "preload": True}
    with server_in_thread([first], transfer=settings, admin_key="admin") as decoder:
        decoder.http.headers["Authorization"] = "Bearer admin"
        decoder.http.put("/admin/models/base", json=entry).raise_for_status()
        assert "holds one model" in decoder.http.put("/admin/models/other", json=entry).text
        transfer((servers[0], decoder), prompt(100), -1)


def test_the_routes_are_absent_by_default_and_need_the_api_key():
    transfer = TransferSettings("127.0.0.1", 0, SECRET)
    for settings, status in [({}, 404), ({"transfer": transfer, "api_key": "key"}, 401)]:
        with server_in_thread([], **settings) as server:
            for route in ("prep_recv", "remote_send", "start_generate"):
                assert post(server, route, [5]).status_code == status


def mid_transfer(pool, decoder, tokens):
    received = decoder.metric("received_pages_sum")
    reply = pool.submit(choices, decoder, tokens)
    wait_until(lambda: decoder.metric("received_pages_sum") > received)
    return reply


@pytest.mark.parametrize(
    ("family", "end"),
    [
        ("llama", signal.SIGKILL),
        pytest.param("qwen3_next", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("llama", signal.SIGSTOP, marks=pytest.mark.slow),
    ],
)
def test_either_process_is_killed_in_mid_transfer(family_folder, monkeypatch, family, end):
    monkeypatch.setenv("TOKENMILL_TRANSFER_SECRET", SECRET)
    model, keyed = family_folder(family), (*LISTENING, "--api-key", "key")

    def decoder_of(prefiller):
        flags = ("--prefill-url", prefiller.url, "--min-prompt-tokens", 30)
        return running_server(model, *keyed, *flags)

    with (
        running_server(model, *keyed, "--prefill-chunk-size", 1, slowed=True) as prefiller,
        decoder_of(prefiller) as doomed,
        decoder_of(prefiller) as decoder,
        ThreadPoolExecutor(1) as pool,
    ):
        for server in (prefiller, doomed, decoder):
            server.http.headers["authorization"] = "Bearer key"
        reply = mid_transfer(pool, doomed, prompt(0, 240))
        doomed.process.kill()
        assert isinstance(reply.exception(), httpx.TransportError)
        wait_until_nothing_is_held(prefiller)
        wait_until(lambda: "/microserving/remote_send" in prefiller.log)

        whole = choices(decoder, prompt(1, 40))
        reply = mid_transfer(pool, decoder, prompt(2, 240))
        prefiller.process.send_signal(end)
        broken = reply.result(60)
        assert counts(decoder) == (1, 1)
        assert "The decoder computes a prompt itself" in decoder.log
        wait_until_nothing_is_held(decoder)

        prefiller.process.kill()
        assert choices(decoder, prompt(1, 40), cache_salt="cold") == whole
        assert choices(decoder, prompt(2, 240), cache_salt="cold") == broken
        assert counts(decoder) == (1, 3)
        assert SECRET not in decoder.log + prefiller.log


def running_router(model, *flags):
    return running([sys.executable, "-m", "tokenmill", "router", model, "--router-port", 0, *flags])


def endpoints_of(router):
    """Their clients, each with its process."""
    endpoints = [Clients(url) for url in re.findall(r"endpoint \d \w+ at (\S+)", router.log)]
    processes = psutil.Process(router.process.pid).children()
    for endpoint in endpoints:
        port = httpx.URL(endpoint.url).port
        (endpoint.process,) = (
            one for one in processes if any(own.laddr.port == port for own in one.net_connections())
        )
    return endpoints


def test_the_router_keeps_its_callers_prompts_apart(tiny):
    with (
        running_router(tiny, "--enable-prefix-cache", "--min-prompt-tokens", 30) as router,
        client_from("127.0.0.2", router.url) as other,
    ):
        prefiller, _ = endpoints_of(router)
        first, second, again = (
            cached_tokens(http, prompt()) for http in (router.http, other, router.http)
        )
        assert first == second < again == 99
        assert prefiller.metric("prefill_tokens_sum") >= 2 * 99


def test_the_router_splits_long_prompts_and_outlives_an_endpoint(tiny):
    flags = ("--endpoint-ports", 0, 0, "--endpoint-num-gpus", 1, 1, "--pd-balance-factor", 0.25)
    with running_router(tiny, *flags, "--min-prompt-tokens", 30, "--api-keys", "a=none") as router:
        prefiller, decoder = endpoints = endpoints_of(router)
        for server in (router, *endpoints):
            assert server.http.get("/v1/models").status_code == 401
            server.http.headers["authorization"] = "Bearer none"
        assert router.http.get("/v1/models", headers={"host": "other"}).status_code == 403
        (model,) = router.client.models.list()
        split = choices(router, prompt())
        assert (counts(decoder), decoder.metric("prefill_tokens_sum")) == ((1, 0), 25)
        choices(router, prompt(1, 30))
        assert counts(decoder) == (1, 0)

        messages = [{"role": "user", "content": "A long question. " * 6}]
        chat = {"model": model.id, "messages": messages, "max_tokens": 9, "temperature": 0}
        chunks = router.client.chat.completions.create(stream=True, **chat)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert text == prefiller.client.chat.completions.create(**chat).choices[0].message.content
        assert counts(decoder) == (2, 0)
        with pytest.raises(openai.BadRequestError, match="max_tokens"):
            router.client.completions.create(model=model.id, prompt="a", max_tokens=-2)

        endless = {"max_tokens": None, "n": 100, "extra_body": {"ignore_eos": True}}
        stream = router.client.completions.create(
            model=model.id, prompt=[5], stream=True, **endless
        )
        next(stream)
        decoder.process.kill()
        with pytest.raises(openai.APIError, match="lost in mid-reply"):
            list(stream)
        assert choices(router, prompt()) == split
        prefiller.process.kill()
        assert router.process.wait(30) == 1
        assert "Every endpoint has ended" in router.log


@pytest.mark.slow
def test_round_robin_takes_the_least_busy_and_a_signal_ends_all(tiny):
    with running_router(tiny, "--router-mode", "round-robin") as router:
        first, second = endpoints_of(router)
        body = {"prompt": [5], "n": 128, "ignore_eos": True, "stream": True, "logprobs": 5}
        with router.http.stream("POST", "/v1/completions", json=body):
            choices(router, prompt())
            assert second.metric("finished_requests_sum") == 1
        wait_until_nothing_is_held(first)
        assert post(first, "prep_recv", [5], end=0).status_code == 404
        router.process.terminate()
        assert router.process.wait(30) == 0
        assert not first.process.is_running()
        assert not second.process.is_running()


def test_endpoints_take_consecutive_gpus_or_share_the_host():
    specs = [EndpointSpec("127.0.0.1", 0, ranks) for ranks in (2, 1, 1)]
    entry = {"model": "m", "threads": None, "engine": {}}
    on_gpus = endpoint_entries(entry | {"device": "cuda:1"}, specs)
    assert [own["device"] for own in on_gpus] == ["cuda:1", "cuda:3", "cuda:4"]
    assert [own["engine"]["tensor_parallel_shards"] for own in on_gpus] == [2, 1, 1]
    staged = entry | {"device": "cuda", "engine": {"pipeline_parallel_stages": 2}}
    assert [own["device"] for own in endpoint_entries(staged, specs)] == [
        f"cuda:{first}" for first in (0, 4, 6)
    ]
    on_host = endpoint_entries(entry | {"device": "cpu"}, specs)
    assert sum(own["engine"]["gpu_memory_utilization"] for own in on_host) == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("router m --endpoint-ports 0", "two or more"),
        ("router m --endpoint-ports 0 0 0 --endpoint-num-gpus 1 1", "each of the 3"),
        ("router m --pd-balance-factor nan", "from 0 to 1"),
        ("router m --router-mode random", "disagg or round-robin"),
        ("router m --router-mode round-robin --pd-balance-factor 0.5", "need --router-mode"),
        ("serve m --prefill-url http://127.0.0.1:1", "needs --kv-transfer-address"),
        ("serve m --min-prompt-tokens 5", "needs --prefill-url"),
        ("serve m --kv-transfer-address 127.0.0.1", "must be HOST:PORT"),
        ("serve m --kv-transfer-address 127.0.0.1:0 --prefill-url localhost:1", "must be a URL"),
        ("serve m --kv-transfer-address 127.0.0.1:0", "Set TOKENMILL_TRANSFER_SECRET"),
    ],
)
def test_flags_that_cannot_work_are_refused(command, message):
    with pytest.raises(ConfigError, match=message):
        tokenmill(*command.split())
