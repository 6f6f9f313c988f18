"""The manifest's pods as real Ray nodes, with its Serve config sent as KubeRay sends it."""

import contextlib
from types import SimpleNamespace

import httpx
import pytest

from tests.support.faults import wait_until
from tests.support.kubernetes import (
    APPLICATIONS,
    manifest_of,
    ready_head,
    ready_pod,
    running_applications,
    status_of,
    submit,
)
from tests.support.namespaces import HEAD_ADDRESS, OTHER_ADDRESS, isolated, other_host

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

API = f"http://{HEAD_ADDRESS}:8000"
HEADERS = {"Host": "tokenmill-serve-svc.team.svc.cluster.local:8000", "Authorization": "Bearer key"}


@pytest.fixture(scope="module")
def cluster(smol_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    entry = {"name": "smol", "model": str(smol_folder), "quantization": "q8"}
    entry |= {"num_workers": 2, "engine": {"pipeline_parallel_stages": 2}}
    entry |= {"placement_strategy": "STRICT_PACK", "prefill": {"min_prompt_tokens": 32}}
    service = manifest_of(folder, [entry], "--port", 8000)["RayService"]
    head = service["rayClusterConfig"]["headGroupSpec"]
    (workers,) = service["rayClusterConfig"]["workerGroupSpecs"]
    assert workers["replicas"] == 2

    with contextlib.ExitStack() as stack:
        stack.enter_context(isolated())
        there = stack.enter_context(other_host())
        joins = f"--address={HEAD_ADDRESS}:6379"

        def start_beside_head(number):
            """It shares the head's address, so it needs ports of its own."""
            first = 20000 + 1000 * number
            ports = {"dashboard-agent-listen-port": first, "metrics-export-port": first + 1}
            ports |= {"min-worker-port": first + 2, "max-worker-port": first + 999}
            group = workers | {"rayStartParams": workers["rayStartParams"] | ports}
            return stack.enter_context(
                ready_pod(group, folder, HEAD_ADDRESS, joins, agent_port=first)
            )

        stack.enter_context(ready_head(head, folder))
        other = stack.enter_context(ready_pod(workers, folder, OTHER_ADDRESS, joins, there))
        start_beside_head(0)
        submit(service)
        wait_until(lambda: running_applications() == 3, 400)
        client = stack.enter_context(
            httpx.Client(base_url=API, headers=HEADERS, timeout=400, trust_env=False)
        )
        yield SimpleNamespace(http=client, other=other, start_worker=start_beside_head)


def completion(tokens, **more):
    prompt = "Count on: " + ", ".join(map(str, range(40)))
    return {"model": "smol", "prompt": prompt, "max_tokens": tokens, "temperature": 0, **more}


def test_the_service_answers_under_its_name_with_the_secrets_key(cluster):
    reply = cluster.http.post("/v1/completions", json=completion(4))
    assert reply.json()["choices"][0]["text"] == ", 40"
    assert status_of(f"{API}/v1/models") == 401
    assert status_of(f"{API}/v1/models", headers=HEADERS | {"Host": "other.example"}) == 403


def test_kuberays_health_check_needs_no_key_and_the_dashboard_does(cluster):
    assert status_of(f"{API}/-/healthz") == 200
    assert status_of(APPLICATIONS) == 401


def test_a_deleted_pod_leaves_without_failing_a_request(cluster):
    cluster.start_worker(1)
    cluster.other.terminate()

    def has_left():
        reply = cluster.http.post("/v1/completions", json=completion(4))
        assert reply.status_code == 200, reply.text
        return cluster.other.poll() is not None

    wait_until(has_left, 280)
    assert has_left()
