"""A cluster whose every CPU is taken."""

import pytest

from tests.support.clusters import command, model_status, write_file
from tests.support.faults import wait_until
from tests.support.namespaces import isolated
from tests.support.servers import Clients
from tokenmill import Client, ServerError
from tokenmill.cluster.local_cluster import running_cluster

pytestmark = pytest.mark.slow

FROM_ZERO = {"autoscaling": {"min_replicas": 0, "downscale_delay_s": 3600}}


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    fixed = {"name": "fixed", "model": str(tiny), "defaults": {"max_tokens": 2, "min_tokens": 2}}
    lingering = {"name": "lingering", "model": str(tiny), **FROM_ZERO}
    path = write_file(tmp_path_factory.mktemp("full"), fixed, lingering)
    with isolated():
        try:
            deployed = command("deploy", path, "--cpus", 2, "--admin-key", "root")
            yield Clients(deployed.stdout.strip())
        finally:
            if left := running_cluster():
                left.stop()


def wait_until_full(cluster):
    wait_until(lambda: cluster.http.get("/status").json()["resources"]["CPU"]["used"] == 2)


def test_a_model_that_may_have_no_replica_starts_without_one(cluster, tiny):
    wait_until_full(cluster)
    with Client(cluster.url, "root") as client:
        entry = {"name": "late", "model": str(tiny), "start_timeout_s": 30, **FROM_ZERO}
        (late,) = client.deploy(entry)
    assert (late.state, late.wanted_replicas, late.replica_details) == ("unloaded", 0, [])


def test_a_bad_update_is_rolled_back(cluster, tiny):
    def replicas():
        return {one["id"] for one in model_status(cluster, "fixed")["replica_details"]}

    wait_until_full(cluster)
    before = replicas()
    with (
        Client(cluster.url, "root") as client,
        pytest.raises(ServerError, match="nothing.*Its earlier settings stay"),
    ):
        client.deploy({"name": "fixed", "model": str(tiny / "nothing")})
    reply = cluster.client.completions.create(model="fixed", prompt="a")
    assert reply.usage.completion_tokens == 2
    wait_until(lambda: model_status(cluster, "fixed")["state"] == "ready")
    assert before.isdisjoint(replicas())  # The old one had to make room.
