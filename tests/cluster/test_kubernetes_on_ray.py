"""The manifest's pods as real Ray nodes, with its Serve config sent as KubeRay sends it."""

import contextlib
import tempfile
from types import SimpleNamespace

import httpx
import pytest
import yaml

from tests.support.faults import wait_until
from tests.support.kubernetes import container_of, manifest_of, running_pod
from tests.support.namespaces import HEAD_ADDRESS, OTHER_ADDRESS, isolated, other_host

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RAY_TOKEN = "t" * 32
# KubeRay adds the token's variables, for `authOptions`.
SECRET = {"TOKENMILL_API_KEY": "key", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": RAY_TOKEN}
SECRET |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
APPLICATIONS = f"http://{HEAD_ADDRESS}:8265/api/serve/applications/"
API = f"http://{HEAD_ADDRESS}:8000"
HEADERS = {"Host": "tokenmill-serve-svc.team.svc.cluster.local:8000", "Authorization": "Bearer key"}


def status_of(url, **arguments):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, **arguments).status_code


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
        logs = stack.enter_context(
            tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        )

        def start(group, address, flags, prefix=(), agent_port=None):
            """Returns once the pod is ready. As under KubeRay, one that ends is started again."""
            probe = container_of(group)["readinessProbe"]["httpGet"]
            url = f"http://{address}:{agent_port or probe['port']}{probe['path']}"
            flags += f" --node-ip-address={address}"
            for _ in range(3):
                pod = stack.enter_context(running_pod(group, SECRET, folder, flags, prefix))
                wait_until(lambda pod=pod: pod.poll() is not None or status_of(url) == 200, 180)
                if pod.poll() is None:
                    return pod
            pytest.fail("The pod does not start.")

        def start_beside_head(number):
            """It shares the head's address, so it needs ports of its own."""
            first = 20000 + 1000 * number
            ports = {"dashboard-agent-listen-port": first, "metrics-export-port": first + 1}
            ports |= {"min-worker-port": first + 2, "max-worker-port": first + 999}
            group = workers | {"rayStartParams": workers["rayStartParams"] | ports}
            return start(group, HEAD_ADDRESS, joins, agent_port=first)

        joins = f"--address={HEAD_ADDRESS}:6379"
        start(head, HEAD_ADDRESS, f"--head --no-monitor --dashboard-host=0.0.0.0 --temp-dir={logs}")
        other = start(workers, OTHER_ADDRESS, joins, there)
        start_beside_head(0)

        token = {"Authorization": f"Bearer {RAY_TOKEN}"}
        operator = stack.enter_context(httpx.Client(headers=token, timeout=120, trust_env=False))
        operator.put(APPLICATIONS, json=yaml.safe_load(service["serveConfigV2"])).raise_for_status()

        def is_running():
            applications = operator.get(APPLICATIONS).json()["applications"].values()
            states = [application["status"] for application in applications]
            assert "DEPLOY_FAILED" not in states, applications
            return states == ["RUNNING"] * 3

        wait_until(is_running, 400)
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
