"""A manifest that is applied again, which Serve takes otherwise than a second `deploy`."""

import json

import httpx
import pytest

from tests.support.faults import wait_until
from tests.support.kubernetes import manifest_of, ready_head, running_applications, submit
from tests.support.namespaces import HEAD_ADDRESS, isolated

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def ask(model, host="tokenmill-head-svc"):
    return httpx.post(
        f"http://{HEAD_ADDRESS}:8080/v1/completions",
        json={"model": model, "prompt": "a", "max_tokens": 2},
        headers={"Host": host, "Authorization": "Bearer key"},
        timeout=200,
        trust_env=False,
    ).status_code


def test_a_model_answers_while_it_and_the_ingress_are_replaced(tiny, tmp_path):
    entry = {"name": "a", "model": str(tiny)}
    before = manifest_of(tmp_path, [entry])["RayService"]
    entries = [entry | {"aliases": ["alias"]}, entry | {"name": "b"}]
    after = manifest_of(tmp_path, entries, "--allow-hosts", "public.example")["RayService"]
    # The head stands in for three workers' pods too.
    head = before["rayClusterConfig"]["headGroupSpec"]
    (workers,) = before["rayClusterConfig"]["workerGroupSpecs"]
    resources = dict.fromkeys(json.loads(workers["rayStartParams"]["resources"].strip("'")), 3)
    head["rayStartParams"] |= {"num-cpus": "3", "resources": f"'{json.dumps(resources)}'"}

    def is_done():
        assert ask("a") == 200
        return running_applications() == 3

    with isolated(), ready_head(head, tmp_path):
        submit(before)
        wait_until(lambda: running_applications() == 2 and ask("a") == 200, 300)
        submit(after)
        wait_until(is_done, 300)
        wait_until(lambda: ask("alias") == ask("b", "public.example") == 200)
