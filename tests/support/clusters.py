"""Real Ray clusters, and the commands that manage them. Use these within `isolated` only."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.faults import wait_until
from tests.support.namespaces import HEAD_ADDRESS
from tokenmill.cluster.local_cluster import running_cluster

ADMIN = {"Authorization": "Bearer root"}
HEAD = f"{HEAD_ADDRESS}:6379"
_RAY_VARIABLES = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "t" * 32, "RAY_ADDRESS": HEAD}
_RAY_VARIABLES |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


def command(*arguments, status=0, joins=False):
    """With `joins`, it goes to the cluster of `ray_node`."""
    result = subprocess.run(
        [sys.executable, "-m", "tokenmill", *map(str, arguments)],
        env=os.environ | (_RAY_VARIABLES if joins else {}),
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stderr
    return result


def write_file(folder, *models):
    path = folder / "models.json"
    path.write_text(json.dumps({"version": 1, "models": models}))
    return path


def model_status(server, name):
    (found,) = (m for m in server.http.get("/status").json()["models"] if m["name"] == name)
    return found


def total(server, metric, pool="decode"):
    """The sum over the replicas of one kind of pool."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == metric]
    return sum(sample.value for sample in samples if sample.labels["pool"] == pool)


def ray_process(title):
    """The local cluster's process with this in its title, or None."""
    for process in running_cluster().process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if title in " ".join(process.cmdline()):
                return process
    return None


@contextlib.contextmanager
def client_for_each_ingress(url, count):
    """By process id. Each client has one connection, which the kernel has given to that replica."""
    one_connection = httpx.Limits(max_connections=1, keepalive_expiry=None)
    clients = {}

    def connect():
        client = httpx.Client(base_url=url, limits=one_connection, timeout=60, trust_env=False)
        stream = opened.enter_context(client).get("/health").extensions["network_stream"]
        _, port = stream.get_extra_info("client_addr")
        listing = subprocess.check_output(["ss", "-Htnp", f"dport = :{port}"], text=True)
        if clients.setdefault(int(re.search(r"pid=(\d+)", listing)[1]), client) is not client:
            client.close()
            time.sleep(0.1)
        return len(clients) == count

    with contextlib.ExitStack() as opened:
        wait_until(connect, 120)
        yield clients


@contextlib.contextmanager
def ray_node(address, cpus, prefix=()):
    """The head, or else a node that joins it. Yields a function that kills all its processes."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        flags = [f"--node-ip-address={address}", f"--num-cpus={cpus}", "--disable-usage-stats"]
        flags += ["--object-store-memory=100000000", "--include-log-monitor=false", "--block"]
        head = ["--head", f"--temp-dir={folder}", "--include-dashboard=false"]
        flags += head if address == HEAD_ADDRESS else [f"--address={HEAD}"]
        log = Path(folder, "log")
        with log.open("w") as output:
            process = psutil.Popen(
                [*prefix, sys.executable, "-u", "-m", "ray.scripts.scripts", "start", *flags],
                env=os.environ | _RAY_VARIABLES,
                stdout=output,
                stderr=output,
            )

        def kill():
            if process.poll() is None:
                for one in [process, *process.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        one.kill()
                process.wait()

        try:
            wait_until(lambda: "runtime started" in log.read_text() or process.poll(), 120)
            assert process.poll() is None, log.read_text()
            yield kill
        finally:
            kill()
