"""Loading, unloading and replacing models under a budget."""

import json
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import HELLO, SMOL
from tests.support.faults import wait_until
from tests.support.servers import DIES_ON, running_server, server_in_thread
from tokenmill.server.registry import local

ADMIN = {"Authorization": "Bearer root"}


def write_file(folder, models, **settings):
    path = folder / "models.yaml"
    path.write_text(json.dumps({"version": 1, "models": models, **settings}))
    return path


def states(server):
    return {model["name"]: model["state"] for model in server.http.get("/status").json()["models"]}


def complete(server, model, **options):
    options = {"prompt": [5], "extra_body": {"ignore_eos": True}} | options
    return server.client.completions.create(model=model, **options)


@pytest.fixture(scope="module")
def many(tiny, tmp_path_factory):
    models = [
        {
            "name": "a",
            "aliases": ["first"],
            "model": str(tiny),
            "defaults": {"max_tokens": 3, "seed": 1},
        },
        {"name": "brief", "model": str(tiny), "idle_seconds": 0.3},
        {"name": "broken", "model": "./nothing", "preload": True},
        *({"name": f"unused-{number}", "model": f"org/unused-{number}"} for number in range(500)),
    ]
    path = write_file(tmp_path_factory.mktemp("many"), models)
    with running_server(path, "--admin-key", "root", slowed=True) as server:
        yield server


def test_models_load_on_first_use_with_their_defaults(many):
    assert len(many.client.models.list().data) == 504
    assert (states(many)["a"], states(many)["broken"]) == ("unloaded", "failed")
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda name: complete(many, name), ["a", "first"] * 2))
    assert many.log.count("mode local") == 1
    assert len({reply.choices[0].text for reply in replies}) == 1
    assert [reply.model for reply in replies[:2]] == ["a", "first"]
    assert replies[0].usage.completion_tokens == 3
    assert complete(many, "a", max_tokens=5).usage.completion_tokens == 5
    with pytest.raises(openai.InternalServerError, match="broken cannot be loaded"):
        complete(many, "broken")
    with pytest.raises(openai.NotFoundError, match="has 504, such as: unused-77,"):
        complete(many, "unused_77")
    with pytest.raises(openai.BadRequestError, match="model is needed"):
        complete(many, "")
    assert many.http.get("/health").status_code == 200


def test_a_model_leaves_when_idle_and_never_while_busy(many):
    for _ in complete(many, "brief", max_tokens=40, stream=True):
        pass
    assert many.log.count("brief is unloaded") == 0
    wait_until(lambda: states(many)["brief"] == "unloaded")
    with complete(many, "brief", max_tokens=1000, stream=True) as abandoned:
        next(abandoned)
    wait_until(lambda: states(many)["brief"] == "unloaded")


def test_each_loaded_model_has_every_metric(many):
    complete(many, "a")
    with complete(many, "brief", max_tokens=1000, stream=True) as stream:
        next(stream)
        families = list(text_string_to_metric_families(many.http.get("/metrics").text))
    models = {one.name: [sample.labels.get("model") for sample in one.samples] for one in families}
    assert len(models) == len(families)
    for name in ("tokenmill_prompt_tokens", "prompt_tokens_sum", "kv_cache_capacity_tokens"):
        assert sorted(models[name]) == ["a", "brief"]


def test_a_dead_engine_is_loaded_again_and_spares_the_others(many):
    with pytest.raises(openai.InternalServerError, match="engine has failed"):
        complete(many, "a", prompt=DIES_ON)
    assert many.http.get("/health").status_code == 200
    assert complete(many, "a").usage.completion_tokens == 3


def test_a_replacement_drops_no_request(many, tiny):
    def put(model, tokens):
        entry = {"model": str(model), "defaults": {"max_tokens": tokens}}
        return many.http.put("/admin/models/org/new", json=entry, headers=ADMIN)

    def traffic():
        lengths = []
        while lengths[-1:] != [4]:
            lengths.append(complete(many, "org/new").usage.completion_tokens)
        return set(lengths)

    assert put(tiny, 2).json()["state"] == "ready"
    long = complete(many, "org/new", max_tokens=60, stream=True)
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(traffic) for _ in range(2)]
        assert put(tiny / "nothing", 3).json()["error"]["code"] == "model_load_failed"
        assert complete(many, "org/new").usage.completion_tokens == 2
        assert put(tiny, 4).status_code == 200
        assert [run.result() for run in runs] == [{2, 4}] * 2
    assert list(long)[-1].choices[0].finish_reason == "length"
    assert many.http.delete("/admin/models/org/new", headers=ADMIN).json()["deleted"]
    assert "org/new" not in states(many)


def test_loading_and_unloading_need_the_admin_key(many, server):
    def post(action, headers=ADMIN):
        return many.http.post(f"/admin/{action}", json={"model": "a"}, headers=headers)

    assert post("load", {}).json()["error"]["code"] == "invalid_admin_key"
    assert server.http.post("/admin/load", json={}).json()["error"]["code"] == "admin_off"
    assert post("load").json()["state"] == "ready"
    stream = complete(many, "a", max_tokens=20, stream=True)
    assert post("unload").json()["state"] == "unloaded"
    assert list(stream)[-1].choices[0].finish_reason == "length"
    refused = many.http.put("/admin/models/b", json={"modle": "x"}, headers=ADMIN).json()
    assert refused["error"]["message"] == "modle: This key is unknown. The nearest is model."
    taken = many.http.put("/admin/models/first", json={"model": "x"}, headers=ADMIN)
    assert taken.status_code == 409


@pytest.mark.parametrize(
    ("path", "keep_alive"),
    [
        ("/v1/chat/completions", ": keep-alive"),
        ("/v1/messages", "event: ping"),
        ("/api/chat", '"content": ""}}'),
    ],
)
def test_a_stream_gets_keep_alives_while_its_model_loads(tiny, monkeypatch, path, keep_alive):
    may_load, locate = threading.Event(), local.locate_model
    monkeypatch.setattr(local, "locate_model", lambda name: may_load.wait(30) and locate(name))
    body = {"messages": [{"role": "user", "content": "a b " * 900}], "stream": True}
    with (
        server_in_thread([{"model": str(tiny)}], keep_alive_seconds=0.05) as server,
        server.http.stream("POST", path, json=body) as response,
    ):
        lines = response.iter_lines()
        assert next(lines).endswith(keep_alive)
        may_load.set()
        assert "maximum context length" in list(filter(None, lines))[-1]


def test_a_wait_for_room_holds_up_nobody_and_ends_with_its_request(tiny, tmp_path):
    large = {"model": str(tiny), "engine": {"kv_cache_host_size": "400MB"}}
    models = [{"name": "a", **large}, {"name": "b", **large}, {"name": "small", "model": str(tiny)}]
    models.append({"name": "typo", **large, "defaults": {"stop_token_ids": [10**6]}})
    path = write_file(tmp_path, models, memory_budget="900MB")
    with running_server(path, "--admin-key", "root", slowed=True) as server:
        with complete(server, "a", max_tokens=1000, stream=True):
            assert server.http.post("/v1/completions", json={"model": "b"}).status_code == 400
            with pytest.raises(openai.APITimeoutError):
                complete(server, "b", timeout=0.5)
            wait_until(lambda: states(server)["b"] == "unloaded")
            assert complete(server, "small", max_tokens=1).choices
        with pytest.raises(openai.InternalServerError, match="typo cannot be loaded"):
            complete(server, "typo")
        assert states(server) == {"a": "ready", "b": "unloaded", "small": "ready", "typo": "failed"}

        def traffic():
            while complete(server, "a", max_tokens=2).usage and not replaced.is_set():
                pass

        replaced = threading.Event()
        with ThreadPoolExecutor() as pool:
            runs = [pool.submit(traffic) for _ in range(2)]
            server.http.put("/admin/models/a", json=large, headers=ADMIN).raise_for_status()
            replaced.set()
            assert [run.exception() for run in runs] == [None, None]
        assert server.log.count("mode local") == 3


def test_three_models_share_a_budget_that_holds_two(smol_folder, tmp_path):
    budget, engine = 790_000_000, {"max_total_sequence_length": 512, "prefill_chunk_size": 128}
    models = [{"name": n, "model": SMOL, "quantization": "q8", "engine": engine} for n in "abc"]
    path = write_file(tmp_path, models, memory_budget=budget)
    options = {"messages": HELLO, "temperature": 0, "max_tokens": 8}

    def ask(name, kind):
        if kind == "ollama":
            sampling = {"temperature": 0, "num_predict": 8}
            body = {"model": name, "messages": HELLO, "stream": False, "options": sampling}
            return server.http.post("/api/chat", json=body).json()["message"]["content"]
        if kind == "anthropic":
            reply = server.http.post("/v1/messages", json=options | {"model": name}).json()
            return reply["content"][0]["text"]
        chunks = server.client.chat.completions.create(model=name, stream=True, **options)
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    def traffic(seed):
        names = random.Random(seed).sample("abc", 3)
        return [ask(name, ["ollama", "anthropic", "openai"][seed % 3]) for name in names]

    with running_server(path) as server, ThreadPoolExecutor(6) as pool:
        most_loaded = 0
        runs = [pool.submit(traffic, seed) for seed in range(6)]
        while not all(run.done() for run in runs):
            most_loaded = max(most_loaded, list(states(server).values()).count("ready"))
            time.sleep(0.1)
        texts = {text for run in runs for text in run.result()}
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    assert (len(texts), most_loaded) == (1, 2)
    assert peak < budget
