"""A cluster of two nodes, each in its own network namespace."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import psutil
import pytest

from tests.support.checkpoints import SMOL, quiet_engine
from tests.support.clusters import (
    ADMIN,
    client_for_each_ingress,
    command,
    model_status,
    ray_node,
    write_file,
)
from tests.support.faults import wait_until
from tests.support.namespaces import HEAD_ADDRESS, OTHER_ADDRESS, isolated, other_host
from tests.support.servers import Clients

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(smol_folder, tmp_path_factory):
    entry = {"name": "smol", "model": SMOL, "quantization": "q8", "replicas": 2}
    path = write_file(tmp_path_factory.mktemp("nodes"), entry)
    with (
        isolated(),
        other_host() as there,
        ray_node(HEAD_ADDRESS, 3),
        ray_node(OTHER_ADDRESS, 2, there) as kill_other,
    ):
        flags = ["--admin-key", "root", "--ingress-replicas", 2]
        server = Clients(command("deploy", path, *flags, joins=True).stdout.strip())
        server.kill_other = kill_other
        yield server


def running_on(server):
    replicas = model_status(server, "smol")["replica_details"]
    return [replica["node"] for replica in replicas if replica["state"] == "running"]


def test_a_conversation_returns_to_its_replica_through_either_ingress(cluster):
    def chat(subject, ingresses):
        messages, earlier = [], 0
        for turn in range(4):
            here, other = ingresses[turn % 2], ingresses[1 - turn % 2]
            messages.append({"role": "user", "content": f"Name a fact about {subject}{turn}."})
            body = {"model": "smol", "messages": messages, "max_tokens": 2}
            reply = here.post("/v1/chat/completions", json=body).json()
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= earlier
            messages.append(reply["choices"][0]["message"])
            earlier = reply["usage"]["prompt_tokens"] - 1
            for ingress in (here, other):  # Each then exchanges its news at once.
                ingress.get("/status")

    with client_for_each_ingress(cluster.url, 2) as clients:
        for subject in range(6):
            chat(subject, list(clients.values()))


def test_the_ranks_of_a_replica_span_the_nodes(cluster, tiny):
    entry = {"model": str(tiny), "num_workers": 2, "placement_strategy": "STRICT_SPREAD"}
    placed = cluster.http.put("/admin/models/split", json=entry, headers=ADMIN, timeout=200).json()
    assert placed["facts"]["device"].startswith("2 ranks of cpu")
    options = {"prompt": "a b", "temperature": 0, "max_tokens": 8}
    text = cluster.client.completions.create(model="split", **options).choices[0].text
    with quiet_engine(tiny) as engine:
        assert text == engine.completions.create(**options).choices[0].text
    cluster.http.delete("/admin/models/split", headers=ADMIN).raise_for_status()


def test_pipeline_stages_span_the_nodes_in_both_pools_and_replace_a_lost_one(cluster, tiny):
    def logprobs(create, prompt):
        reply = create(prompt=prompt, temperature=0, max_tokens=8, logprobs=1)
        return reply.choices[0].logprobs.token_logprobs

    def decoders():
        replicas = model_status(cluster, "staged")["replica_details"]
        return {replica["id"] for replica in replicas if replica["state"] == "running"}

    def later_stages():
        processes = psutil.Process().children(recursive=True)
        return [one for one in processes if one.is_running() and one.name() == "ray::join"]

    entry = {"model": str(tiny), "engine": {"pipeline_parallel_stages": 2}}
    entry |= {"placement_strategy": "STRICT_SPREAD", "cpus": 0.5, "memory": "400MB"}
    entry |= {"prefill": {"min_prompt_tokens": 100}}
    placed = cluster.http.put("/admin/models/staged", json=entry, headers=ADMIN, timeout=280)
    assert "2 stages" in placed.raise_for_status().json()["facts"]["device"]
    short, long = [5, 6, 7], [3 + number % 89 for number in range(300)]
    with quiet_engine(tiny) as engine:
        expected = [logprobs(engine.completions.create, prompt) for prompt in (short, long)]
    ours = partial(logprobs, partial(cluster.client.completions.create, model="staged"))
    assert [ours(short), ours(long)] == expected
    wait_until(lambda: model_status(cluster, "staged")["counters"]["remote_prefills"] == 1)

    before, stages = decoders(), later_stages()
    assert len(stages) == 2
    for stage in stages:
        stage.kill()
    assert ours(short) == expected[0]
    wait_until(lambda: decoders() and decoders().isdisjoint(before))
    cluster.http.delete("/admin/models/staged", headers=ADMIN, timeout=200).raise_for_status()
    wait_until(lambda: not later_stages())


def test_the_loss_of_a_node(cluster):
    def complete(prompt, **options):
        options |= {"max_tokens": 120, "temperature": 0, "extra_body": {"ignore_eos": True}}
        return cluster.client.completions.create(model="smol", prompt=prompt, **options)

    def ending(stream):
        with contextlib.closing(stream):
            try:
                return list(stream)[-1].choices[0].finish_reason
            except openai.APIError as error:
                return error.code

    def message(prompt):
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 120}
        body["output_format"] = {
            "type": "json_schema",
            "schema": {"type": "string", "minLength": 999},
        }
        return cluster.http.post("/v1/messages", json=body, timeout=200).status_code

    assert len(set(running_on(cluster))) == 2
    with ThreadPoolExecutor(6) as pool:
        streams = []
        for prompt in "ab":
            streams.append(complete(prompt, stream=True))
            next(streams[-1])
        wholes = [pool.submit(complete, prompt) for prompt in "cd"]
        messages = [pool.submit(message, prompt) for prompt in "ef"]
        wait_until(lambda: model_status(cluster, "smol")["counters"]["running_sequences"] == 6)
        cluster.kill_other()
        assert sorted(map(ending, streams)) == ["length", "replica_lost"]
        assert [whole.result().usage.completion_tokens for whole in wholes] == [120, 120]
        assert [sent.result() for sent in messages] == [200, 200]
    wait_until(lambda: len(running_on(cluster)) == 2 and len(set(running_on(cluster))) == 1, 120)
