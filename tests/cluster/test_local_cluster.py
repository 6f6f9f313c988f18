"""A cluster that `deploy` starts, with two ingress replicas and a prefill pool.

The tests share it, and the last one stops it.
"""

import asyncio
import contextlib
import json
import re
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai
import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, opened
from tests.support.checkpoints import HELLO, SMOL, quiet_engine
from tests.support.clusters import (
    ADMIN,
    client_for_each_ingress,
    command,
    model_status,
    ray_process,
    total,
    write_file,
)
from tests.support.faults import wait_until
from tests.support.namespaces import isolated
from tests.support.servers import Clients, bearer, cached_tokens, client_from, key_tokens
from tokenmill import AsyncClient, Client, ServerError
from tokenmill.catalog.reading import entry_of
from tokenmill.cluster.local_cluster import running_cluster
from tokenmill.cluster.naming import PREFILL_PREFIX

SCALING = {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 2}
SCALING |= {"target_ongoing_requests": 2, "upscale_delay_s": 0.5, "downscale_delay_s": 3}
SCALING |= {"metrics_interval_s": 0.3, "look_back_period_s": 1}
SCALED = {"name": "smol", "model": SMOL, "quantization": "q8", "autoscaling": SCALING}
SCALED |= {"runtime_env": {"env_vars": {"TOKENMILL_ISA": "avx2"}}}
PREFILL = {"cpus": 0, "min_prompt_tokens": 100}
MAX_QUEUE = 30
DASHBOARD = Path(__file__).parents[2] / "docs/grafana.json"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def cluster(folder, tiny, smol_folder):
    steady = {"name": "tiny", "model": str(tiny), "defaults": {"max_tokens": 2}, "prefill": PREFILL}
    path = write_file(folder, SCALED, steady | {"system": "Be brief."})
    with isolated():
        try:
            flags = ["--cpus", 4, "--ingress-replicas", 2, "--max-queue", MAX_QUEUE]
            deployed = command("deploy", path, *flags, "--admin-key", "root")
            yield Clients(deployed.stdout.strip())
        finally:
            if left := running_cluster():
                left.stop()


@pytest.fixture
def ingresses(cluster):
    with client_for_each_ingress(cluster.url, 2) as clients:
        yield clients


def long_stream(server, model):
    options = {"prompt": "a", "max_tokens": 4000, "extra_body": {"ignore_eos": True}}
    return server.client.completions.create(model=model, stream=True, **options)


def test_it_listens_on_loopback_only(cluster):
    listing = subprocess.run(["ss", "-Hltn"], capture_output=True, text=True, check=True).stdout
    addresses = [line.split()[3] for line in listing.splitlines()]
    assert "127.0.0.1:8000" in addresses
    assert all("127.0.0.1" in address for address in addresses)


@pytest.mark.slow
def test_llama_cpps_routes_reach_a_replica(cluster):
    def post(path, **body):
        return cluster.http.post(path, json={"model": "tiny", **body}).json()

    prompt = post("/apply-template", messages=HELLO)["prompt"]
    tokens = post("/tokenize", content=prompt, add_special=True, with_pieces=True)["tokens"]
    result = post("/completion", prompt=prompt, return_tokens=True, ignore_eos=True)
    assert (result["tokens_evaluated"], len(result["tokens"])) == (len(tokens), 2)
    assert "fill in" in post("/infill", input_prefix="a", input_suffix="b")["error"]["message"]
    info, props = (
        cluster.http.get(f"/{route}?model=tiny").json() for route in ("tokenizer_info", "props")
    )
    assert info["eos_token"] == props["eos_token"] != ""


@pytest.mark.slow
def test_replicas_follow_the_load_from_zero_and_back(cluster):
    def replicas():
        return model_status(cluster, "smol")["replicas"]

    assert replicas() == 0
    reply = cluster.client.chat.completions.create(model="smol", messages=HELLO, temperature=0)
    assert reply.choices[0].message.content.startswith("Hello")
    wait_until(lambda: replicas() == 1)
    assert model_status(cluster, "smol")["facts"]["device"].startswith("cpu (avx2), 1 thread")
    streams = [long_stream(cluster, "smol") for _ in range(4)]
    wait_until(lambda: replicas() == 2, 120)
    for abandoned in streams:
        abandoned.close()
    wait_until(lambda: model_status(cluster, "smol")["state"] == "unloaded", 60)
    assert cluster.metric("tokenmill_open_requests") == 0


@pytest.mark.slow
def test_an_update_under_load_fails_no_request_and_spares_the_rest(cluster, folder, tiny):
    def traffic():
        lengths = set()
        while not done.is_set() or 3 not in lengths:
            reply = cluster.client.completions.create(model="tiny", prompt="a", temperature=0)
            lengths.add(reply.usage.completion_tokens)
            done.wait(0.1)
        return lengths

    changed = {
        "name": "tiny",
        "model": str(tiny),
        "system": "Be brief.",
        "defaults": {"max_tokens": 3},
        "prefill": PREFILL,
    }
    done = threading.Event()
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(traffic) for _ in range(2)]
        try:
            progress = command("deploy", write_file(folder, SCALED, changed)).stderr
            with pytest.raises(ServerError, match="nothing.*Its earlier settings stay"):
                Client(api_key="root").deploy(changed | {"model": str(tiny / "nothing")})
        finally:
            done.set()
        assert [run.result() for run in runs] == [{2, 3}] * 2
    assert "smol: unchanged" in progress
    wait_until(lambda: model_status(cluster, "tiny")["state"] == "ready")
    wait_until(lambda: model_status(cluster, "tiny")["prefill"]["state"] == "ready")


def test_routes_errors_and_metrics_cross_ray(cluster):
    body = {"model": "tiny", "messages": HELLO, "temperature": 0}
    text = cluster.client.chat.completions.create(**body).choices[0].message.content
    chunks = cluster.client.chat.completions.create(**body, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert cluster.http.post("/v1/messages", json=body).json()["content"][0]["text"] == text
    assert "Be brief." in cluster.http.post("/apply-template", json=body).json()["prompt"]
    with pytest.raises(openai.BadRequestError) as caught:
        cluster.client.completions.create(model="tiny", prompt="a b " * 900, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")
    broken = {"type": "json_object", "schema": {"$ref": "#/nowhere"}}
    assert (
        cluster.http.post(
            "/v1/chat/completions", json=body | {"response_format": broken}
        ).status_code
        == 400
    )

    async def predict():
        async with AsyncClient() as client:
            (result,) = await client.predict("tiny", "Hello", temperature=0)
            pieces = [piece async for piece in client.stream("tiny", "Hello", temperature=0)]
        return result.generated_text, "".join(pieces)

    assert asyncio.run(predict()) == (text, text)
    wait_until(lambda: total(cluster, "tokenmill_finished_requests_total") >= 5)
    assert total(cluster, "finished_requests_sum") >= 5
    exposed = cluster.http.get("/metrics").text
    for name in re.findall(r"tokenmill_\w+", DASHBOARD.read_text()):
        assert re.search(rf"^{name}\b", exposed, re.MULTILINE)


@pytest.mark.slow
def test_requests_that_wait_in_the_ingress_count_in_the_queue_and_the_latency(cluster, tiny):
    def seconds_to_first_tokens():
        return model_status(cluster, "narrow")["counters"]["time_to_first_token_seconds"]

    entry = {"model": str(tiny), "cpus": 0, "max_ongoing_requests": 1}
    cluster.http.put("/admin/models/narrow", json=entry, headers=ADMIN).raise_for_status()
    replica = ray_process("narrow")
    before = seconds_to_first_tokens()
    with ThreadPoolExecutor(3) as pool:
        replica.suspend()
        try:
            ask = partial(cluster.client.completions.create, model="narrow", max_tokens=1)
            replies = [pool.submit(ask, prompt="a") for _ in range(3)]
            wait_until(lambda: model_status(cluster, "narrow")["waiting_requests"] == 2)
            time.sleep(2)
        finally:
            replica.resume()
        assert all(reply.result().choices for reply in replies)
    wait_until(lambda: seconds_to_first_tokens() > before + 2 * 2)
    assert model_status(cluster, "narrow")["waiting_requests"] == 0
    cluster.http.delete("/admin/models/narrow", headers=ADMIN).raise_for_status()


def test_the_pool_computes_what_the_decoder_lacks_of_a_long_prompt(cluster, tiny):
    first = [3 + number % 89 for number in range(320)]
    prompts = [first[:40], [*first, 5], [*first, *[7] * 160, 5], [*first, 9]]
    options = {"max_tokens": 8, "temperature": 0, "logprobs": 1}
    with quiet_engine(tiny) as alone:
        for prompt in prompts:
            (ours,) = cluster.client.completions.create(
                model="tiny", prompt=prompt, **options
            ).choices
            (expected,) = alone.completions.create(prompt=prompt, **options).choices
            assert ours.text == expected.text
            assert ours.logprobs.token_logprobs == expected.logprobs.token_logprobs
    wait_until(lambda: total(cluster, "tokenmill_remote_prefills_total") == 2)
    pages = (480 - 32) // 16  # The short prompt has left two whole pages on the decoder.
    wait_until(lambda: total(cluster, "tokenmill_sent_pages_total", "prefill") == pages)
    assert total(cluster, "tokenmill_remote_prefill_failures_total") == 0


def test_ingress_replicas_share_the_stored_responses(ingresses):
    first, second = ingresses.values()
    body = {"model": "tiny", "input": "Hello"}
    earlier = first.post("/v1/responses", json=body).json()
    path = f"/v1/responses/{earlier['id']}"
    assert second.get(path).json() == earlier
    later = second.post("/v1/responses", json=body | {"previous_response_id": earlier["id"]}).json()
    assert later["usage"]["input_tokens"] > earlier["usage"]["input_tokens"]
    second.delete(path).raise_for_status()
    gone = first.get(path)
    assert gone.status_code == 404
    assert earlier["id"] in gone.json()["error"]["message"]


def test_callers_are_kept_apart_and_counted_through_either_ingress(cluster, ingresses):
    first, second = ingresses.values()
    prompt = [3 + number % 83 for number in range(9, 59)]
    assert cached_tokens(first, prompt, model="tiny") == 0
    with client_from("127.0.0.2", cluster.url) as other:
        assert cached_tokens(other, prompt, model="tiny") == 0
        stored = first.post("/v1/responses", json={"model": "tiny", "input": "Hello"}).json()
        assert other.get(f"/v1/responses/{stored['id']}").status_code == 404
    assert cached_tokens(second, prompt, model="tiny") == 49
    assert [cached_tokens(one, prompt, ADMIN, model="tiny") for one in (first, second)] == [0, 49]
    for ingress in (first, second):
        wait_until(lambda one=ingress: key_tokens(one)["admin", "prompt"] == 100)


@pytest.mark.slow
def test_a_deployment_cannot_open_the_cluster_and_can_change_its_keys(cluster, folder):
    def status(key):
        return cluster.http.get("/v1/models", headers=bearer(key)).status_code

    path = write_file(folder)
    assert "--allow-no-key" in command("deploy", path, "--host", "0.0.0.0", status=1).stderr
    command("deploy", path, "--api-keys", "ann=first")
    assert (status("first"), status("second")) == (200, 401)
    command("deploy", path, "--api-keys", "")
    assert status("second") == 200


def test_ingress_replicas_share_one_queue_and_its_metrics(cluster, ingresses):
    def everywhere(line):
        return all(f"\n{line}\n" in one.get("/metrics").text for one in ingresses.values())

    def statuses():
        body = {"model": "tiny", "prompt": "a"}
        return [one.post("/v1/completions", json=body).status_code for one in ingresses.values()]

    capacity = MAX_QUEUE + 2 * entry_of(SCALED).most_ongoing
    with contextlib.ExitStack() as held:
        for _ in range(capacity):  # A request is in progress while its body is awaited.
            connection = held.enter_context(socket.create_connection(("127.0.0.1", 8000)))
            head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
            connection.sendall(head.encode())
        wait_until(lambda: everywhere(f"tokenmill_open_requests {capacity}.0"))
        assert statuses() == [429, 429]
        wait_until(lambda: everywhere("tokenmill_refused_requests_total 2.0"))
    wait_until(lambda: everywhere("tokenmill_open_requests 0.0"))
    assert statuses() == [200, 200]


@pytest.mark.slow
def test_the_loss_of_an_ingress_replica_loses_no_stored_response(cluster, ingresses):
    (lost, first), (_, second) = ingresses.items()
    stored = first.post("/v1/responses", json={"model": "tiny", "input": "Hello"}).json()
    psutil.Process(lost).kill()
    assert second.get(f"/v1/responses/{stored['id']}").json() == stored
    wait_until(lambda: not psutil.pid_exists(lost))
    with client_for_each_ingress(cluster.url, 2) as replaced:
        for client in replaced.values():
            assert client.get(f"/v1/responses/{stored['id']}").json() == stored


@pytest.mark.slow
def test_the_shared_actor_is_filled_again_after_its_loss(cluster):
    def is_filled():
        status = cluster.http.get("/status").json()
        return status["url"] == cluster.url and model_status(cluster, "tiny")["counters"]

    ray_process("SharedState").kill()
    assert cluster.client.completions.create(model="tiny", prompt="a").choices
    wait_until(is_filled, 60)


def test_too_many_cpus_are_refused_with_both_numbers(cluster, tiny):
    entry = {"model": str(tiny), "cpus": 10, "replicas": 2}
    response = cluster.http.put("/admin/models/large", json=entry, headers=ADMIN)
    assert "large needs 20 CPUs, and the cluster has 4 CPUs" in response.json()["error"]["message"]


@pytest.mark.slow
def test_the_page_deploys_shows_why_a_model_failed_and_stops_it(cluster, folder):
    with chromium() as browser, opened(browser, f"{cluster.url}/#status") as page:
        expect(page.get_by_label("Nodes")).to_contain_text("1 of 4")
        expect(page.get_by_label("Replicas")).to_contain_text("prefill: 1 of 1")
        page.get_by_role("button", name="Deploy").click()
        page.get_by_label("Model file").fill(
            f"version: 1\nmodels: [{{name: bad, model: {folder}}}]"
        )
        page.get_by_label("Admin key").fill("root")
        page.keyboard.press("Enter")
        page.keyboard.press("Escape")
        expect(page.get_by_role("region", name="Deploy")).to_contain_text("config.json")

        with pytest.raises(openai.InternalServerError, match="bad cannot be loaded"):
            cluster.client.completions.create(model="bad", prompt="a")
        listed = {m["name"]: m for m in json.loads(command("status", "--json").stdout)["models"]}
        assert (listed["bad"]["state"], listed["bad"]["replicas"]) == ("failed", 0)
        assert (listed["tiny"]["state"], listed["tiny"]["replicas"]) == ("ready", 1)

        page.get_by_label("Logs of bad").click()
        page.get_by_role("button", name="Fetch").click()
        log = page.get_by_role("dialog").locator("pre")
        expect(log).to_contain_text("It cannot start")
        assert log.inner_text().count("== Replica") == 1
        page.keyboard.press("Escape")
        page.get_by_label("Stop bad").click()
        page.get_by_role("dialog").get_by_role("button", name="Stop").click()
        expect(page.get_by_text("Stopped: bad")).to_be_visible()
        expect(page.get_by_label("Models")).not_to_contain_text("bad")


@pytest.mark.slow
def test_a_taken_port_leaves_the_service_as_it_was(cluster, folder):
    with socket.create_server(("127.0.0.1", 8001)):
        refusal = command("deploy", write_file(folder), "--port", 8001, status=1).stderr
    assert re.search("port 8001: Address already in use.*earlier settings stay", refusal)
    assert cluster.client.completions.create(model="tiny", prompt="a").choices


@pytest.mark.slow
def test_fewer_ingress_replicas_fail_no_request(cluster, folder):
    def listeners():
        return subprocess.check_output(["ss", "-Hltn", "sport = :8000"], text=True).splitlines()

    def traffic():
        while not done.is_set():
            cluster.client.completions.create(model="tiny", prompt="a")
            done.wait(0.1)

    done = threading.Event()
    assert len(listeners()) == 2
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(traffic) for _ in range(4)]
        try:
            command("deploy", write_file(folder), "--ingress-replicas", 1)
            wait_until(lambda: len(listeners()) == 1)
            command("deploy", write_file(folder), "--ingress-replicas", 2)
        finally:
            done.set()
        assert [run.exception() for run in runs] == [None] * 4
    assert len(listeners()) == 2


@pytest.mark.slow
def test_stopping_a_model_finishes_the_requests_that_wait_for_it(cluster):
    body = {"model": "tiny", "prompt": "a", "max_tokens": 900, "ignore_eos": True}
    with ThreadPoolExecutor(24) as pool:
        sent = [pool.submit(cluster.http.post, "/v1/completions", json=body) for _ in range(24)]
        wait_until(
            lambda: (
                model_status(cluster, "tiny")["open_requests"] + sum(one.done() for one in sent)
                >= 24
            )
        )
        Client(api_key="root").stop("tiny")
        assert {one.result().status_code for one in sent} == {200}
    assert cluster.http.post("/v1/completions", json=body).status_code == 404
    wait_until(lambda: cluster.http.get("/status").json()["resources"]["CPU"]["used"] == 0)
    wait_until(lambda: ray_process(PREFILL_PREFIX) is None)


def test_stopping_everything_leaves_no_process(cluster):
    processes = running_cluster().process().children(recursive=True)
    command("stop", "--all")
    assert running_cluster() is None
    wait_until(lambda: not any(map(is_alive, processes)))
    assert "No cluster is running" in command("status", status=1).stderr


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
