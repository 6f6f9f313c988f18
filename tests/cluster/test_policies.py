"""What replicas and the ingress decide by themselves. No cluster runs."""

import asyncio
import contextlib
import logging
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
from ray.serve._private.common import ReplicaState
from ray.serve._private.logging_utils import StreamToLogger

from tests.support.checkpoints import quiet_engine
from tests.support.faults import Gate, core_of, wait_until
from tokenmill import AsyncEngine
from tokenmill.catalog.reading import entry_of
from tokenmill.cli import ps
from tokenmill.cluster import deployments, local_cluster, remote_models, replica
from tokenmill.cluster.scaling import wanted_replicas
from tokenmill.cluster.serve_state import App
from tokenmill.server.errors import ApiError
from tokenmill.server.registry.status import ReplicaStatus, Status
from tokenmill.system.progress import progress_bar


@pytest.mark.parametrize(
    ("requests", "demands", "wanted"),
    [(8, [0.1, 0.1], 2), (4, [1.6, 0.8], 3), (1, [4.0, 0.0], 1), (0, [0.8, 0.8], 0)],
    ids=["many requests", "many tokens", "one request cannot be split", "idle"],
)
def test_replicas_follow_requests_or_their_tokens(requests, demands, wanted):
    context = SimpleNamespace(
        current_num_replicas=2,
        total_num_requests=requests,
        aggregated_metrics={"demand": dict(enumerate(demands))},
        config=SimpleNamespace(get_target_ongoing_requests=lambda: 4),
    )
    assert wanted_replicas(context)[0] == pytest.approx(wanted)


def test_a_busy_replica_is_healthy_and_reports_its_queued_tokens(tiny):
    async def probe(engine):
        held, gate = SimpleNamespace(_engine=engine), Gate(engine)
        start = partial(engine.completions.create, stream=True, ignore_eos=True)
        try:
            streams = [await start(prompt=[5] * 160)]
            wait_until(lambda: core_of(engine).scheduler.running)
            streams.append(await start(prompt=[6] * 320))
            gate.allow(1)
            wait_until(lambda: core_of(engine).scheduler.waiting)
            await replica.Replica.check_health(held)
            return (await replica.Replica.record_autoscaling_stats(held))["demand"]
        finally:
            gate.open()

    config = {"max_num_sequence": 1, "max_total_sequence_length": 1024}
    with quiet_engine(tiny, AsyncEngine, **config) as engine:
        assert asyncio.run(probe(engine)) == pytest.approx((160 + 320) / 1024, rel=0.1)


def test_the_first_chunk_travels_at_once_and_later_ones_together(monkeypatch):
    async def batches():
        may_go_on = asyncio.Semaphore(0)

        async def results():
            for first in ("count", "first"):
                yield first
                await may_go_on.acquire()
            for later in range(3):
                yield later
                await asyncio.sleep(0.001)

        received = []
        async for batch in replica._in_batches(results()):
            received.append(batch)
            may_go_on.release()
        return received

    monkeypatch.setattr(replica, "_SECONDS_A_BATCH", 3600)
    assert asyncio.run(asyncio.wait_for(batches(), 30)) == [["count"], ["first"], [0, 1, 2]]


def test_a_wait_for_a_replica_has_a_deadline(monkeypatch, caplog):
    config = {"model": "org/a", "start_timeout_s": 60}
    app = App("app", "RUNNING", "No node is free.", config, "version", 1, [], None, None)
    wait = remote_models._Wait(app, None)
    wait.check(app)
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 61)
    monkeypatch.setattr(remote_models, "time", later)
    with pytest.raises(ApiError, match="^No replica of org/a has started in time.$") as caught:
        wait.check(app)
    assert (caught.value.status, caught.value.code) == (503, "no_replica")
    assert "No node is free" in caplog.text


@pytest.mark.parametrize(
    ("state", "status", "expected"),
    [
        (ReplicaState.STARTING, "DEPLOYING", ("loading", 0)),
        (ReplicaState.UPDATING, "DEPLOYING", ("updating", 1)),
        (ReplicaState.PENDING_MIGRATION, "RUNNING", ("ready", 1)),
    ],
)
def test_only_a_model_without_a_loaded_replica_shows_as_loading(state, status, expected):
    replicas = [ReplicaStatus(id="a", state=state.value.lower(), node="node")]
    app = App("app", status, "", {}, "version", 1, replicas, None, None)
    assert (app.state, app.running) == expected


def test_ps_points_to_a_running_cluster(monkeypatch, capsys):
    monkeypatch.setattr(ps, "running_servers", list)
    monkeypatch.setattr(local_cluster, "running_cluster", object)
    ps.ps()
    assert "`tokenmill status` lists its models" in capsys.readouterr().err


def test_a_replicas_log_gets_no_progress_bar():
    log = StreamToLogger(logging.getLogger(__name__), logging.INFO, sys.stderr)
    with contextlib.redirect_stderr(log), progress_bar("Packing weights", 10, "B") as bar:
        assert bar.disable


def test_a_clusters_status_does_not_show_callers_why_a_model_failed(monkeypatch):
    pool = {"state": "failed", "error": "No file /private exists.", "replicas": 0}
    model = {"name": "a", "adapters": [], "app": "default", "prefill": pool, **pool}
    status = Status(models=[model], memory={"used": 0, "budget": None})
    monkeypatch.setattr(remote_models.overview, "status_of", lambda apps: status)
    peers = SimpleNamespace(exchange=lambda: asyncio.sleep(0), open_requests=lambda name: 3)
    app = SimpleNamespace(entry=entry_of({"model": "org/a"}))
    models = SimpleNamespace(_apps={"a": app}, _peers=peers)
    (shown,) = asyncio.run(remote_models.RemoteModels.status(models)).models
    assert shown.error == shown.prefill.error
    assert shown.error == "a cannot be loaded. The server's log has the cause."
    assert shown.waiting_requests == 3


@pytest.mark.parametrize(("fields", "cores"), [({}, 1), ({"threads": 3}, 3), ({"cpus": 4}, 4)])
def test_a_replica_uses_the_cores_that_it_reserves(fields, cores):
    entry = entry_of({"model": "org/a", **fields})
    options = deployments._actor_options(entry)
    assert options["num_cpus"] == entry.worker_threads == cores
    assert options["runtime_env"]["env_vars"]["OMP_NUM_THREADS"] == str(cores)
