"""A real model with a prefill pool, whose workers are killed. The tests share one cluster."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import SMOL
from tests.support.clusters import command, model_status, ray_process, total, write_file
from tests.support.faults import wait_until
from tests.support.namespaces import isolated
from tests.support.servers import Clients
from tokenmill import Client
from tokenmill.cluster.local_cluster import running_cluster
from tokenmill.cluster.naming import MODEL_PREFIX, PREFILL_PREFIX

pytestmark = pytest.mark.slow

ENTRY = {"name": "smol", "model": SMOL, "engine": {"prefill_chunk_size": 64}}
OPTIONS = {"max_tokens": 8, "temperature": 0, "logprobs": 1}
# It takes the pool several seconds, and the metrics show its first pages within one.
LONG = 1200
HELD = ("reserved_pages", "kv_cache_used_tokens", "running_sequences", "waiting_sequences")


@pytest.fixture(scope="module")
def cluster(smol_folder, tmp_path_factory):
    path = write_file(tmp_path_factory.mktemp("pools"), ENTRY | {"prefill": {}})
    with isolated():
        try:
            yield Clients(
                command("deploy", path, "--cpus", 3, "--admin-key", "root").stdout.strip()
            )
        finally:
            if left := running_cluster():
                left.stop()


@pytest.fixture(autouse=True)
def nothing_stays_held(cluster):
    def is_idle():
        model = model_status(cluster, "smol")
        pools = [pool for pool in (model, model["prefill"]) if pool is not None]
        has_reports = all(pool["counters"] for pool in pools)
        return has_reports and not any(
            pool["open_requests"] or any(pool["counters"][name] for name in HELD) for pool in pools
        )

    yield
    wait_until(is_idle, 120)


def prompt_of(seed, length):
    return random.Random(seed).choices(range(1000, 30000), k=length)


def complete(cluster, prompt):
    reply = cluster.client.completions.create(model="smol", prompt=prompt, **OPTIONS)
    return reply.choices[0].text, reply.choices[0].logprobs.token_logprobs


def expected(engine, prompt):
    reply = engine.completions.create(prompt=prompt, **OPTIONS)
    return reply.choices[0].text, reply.choices[0].logprobs.token_logprobs


def counter(cluster, name):
    return model_status(cluster, "smol")["counters"].get(name, 0)


def wait_for_first_pages(cluster):
    wait_until(lambda: counter(cluster, "reserved_pages") > 2, 120)


def test_the_decoder_finishes_the_prompt_of_a_killed_prefill_worker(cluster, smol):
    prompt, worker = prompt_of(0, LONG), ray_process(PREFILL_PREFIX)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(complete, cluster, prompt)
        wait_for_first_pages(cluster)
        worker.kill()
        assert reply.result() == expected(smol, prompt)
    wait_until(lambda: counter(cluster, "remote_prefill_failures") == 1)
    assert 0 < total(cluster, "tokenmill_received_pages_total") < LONG // 16


def test_the_request_of_a_killed_decoder_starts_again(cluster, smol):
    prompt, decoder = prompt_of(1, LONG), ray_process(MODEL_PREFIX)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(complete, cluster, prompt)
        wait_for_first_pages(cluster)
        decoder.kill()
        assert reply.result() == expected(smol, prompt)
    wait_until(lambda: counter(cluster, "remote_prefills") == 1)
    assert counter(cluster, "remote_prefill_failures") == 0  # These are the new decoder's.


def test_a_client_that_leaves_ends_the_transfer(cluster):
    before = total(cluster, "tokenmill_sent_pages_total", "prefill")
    with cluster.client.completions.create(model="smol", prompt=prompt_of(2, 6000), stream=True):
        wait_for_first_pages(cluster)
    wait_until(lambda: model_status(cluster, "smol")["prefill"]["open_requests"] == 0)
    assert total(cluster, "tokenmill_sent_pages_total", "prefill") - before < 6000 // 16


def test_the_pool_scales_to_zero_and_back_without_the_decoder(cluster, smol):
    def pool():
        return model_status(cluster, "smol")["prefill"]

    def scale(**more):
        scaling = {"min_replicas": 0, "metrics_interval_s": 0.3, "look_back_period_s": 1, **more}
        with Client(cluster.url, "root") as client:
            client.deploy(ENTRY | {"prefill": {"autoscaling": scaling, "min_prompt_tokens": 50}})

    decoders = model_status(cluster, "smol")["replica_details"]
    scale(downscale_delay_s=1)
    wait_until(lambda: pool()["state"] == "unloaded" and not pool()["replica_details"], 120)
    scale(downscale_delay_s=3600, initial_replicas=0)
    transfers = counter(cluster, "remote_prefills")
    assert pool()["wanted_replicas"] == 0
    assert complete(cluster, prompt_of(3, 60)) == expected(smol, prompt_of(3, 60))
    wait_until(lambda: pool()["state"] == "ready", 120)
    assert counter(cluster, "remote_prefills") == transfers
    assert complete(cluster, prompt_of(4, 60)) == expected(smol, prompt_of(4, 60))
    wait_until(lambda: counter(cluster, "remote_prefills") == transfers + 1)
    assert model_status(cluster, "smol")["replica_details"] == decoders


def test_the_commands_show_the_pool_until_it_is_removed(cluster):
    assert "smol (prefill)" in command("status").stdout
    assert "== Prefill replica" in command("logs", "smol").stdout
    with Client(cluster.url, "root") as client:
        (model,) = client.deploy(ENTRY)
    assert model.prefill is None
    wait_until(lambda: ray_process(PREFILL_PREFIX) is None)
