"""Reads the manifest, and does to a pod template what KubeRay and the kubelet would."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import yaml

from tests.support.clusters import write_file
from tests.support.commands import tokenmill
from tests.support.faults import wait_until
from tests.support.namespaces import HEAD_ADDRESS

NAMESPACE = "team"
APPLICATIONS = f"http://{HEAD_ADDRESS}:8265/api/serve/applications/"
_RAY_TOKEN = "t" * 32
_OPERATOR = {
    "headers": {"Authorization": f"Bearer {_RAY_TOKEN}"},
    "timeout": 120,
    "trust_env": False,
}
_SECRET = {"TOKENMILL_API_KEY": "key"}
# KubeRay adds the first two, for `authOptions`. The others spare a small machine.
_RAY_VARIABLES = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _RAY_TOKEN}
_RAY_VARIABLES |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


def manifest_of(folder, entries, *flags):
    """Each object's spec, by its kind."""
    printed = tokenmill("deploy", write_file(folder, *entries), "--kubernetes", *flags)
    return {document["kind"]: document["spec"] for document in yaml.safe_load_all(printed)}


def container_of(group):
    return group["template"]["spec"]["containers"][0]


def environment_of(group, secret):
    container = container_of(group)
    has_secret = {"secretRef": {"name": "tokenmill"}} in container.get("envFrom", ())
    variables = dict(secret) if has_secret else {}
    for variable in container["env"]:
        if variable.get("valueFrom") == {"fieldRef": {"fieldPath": "metadata.namespace"}}:
            value = NAMESPACE
        else:
            value = re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], variable["value"])
        variables[variable["name"]] = value
    return variables


@contextlib.contextmanager
def _running_pod(group, cache, flags, prefix):
    """`cache` stands in for the volume. Yields the process that would be the container's first."""
    variables = {
        name: value.replace("/cache", str(cache))
        for name, value in environment_of(group, _SECRET).items()
    }
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    own = " ".join(f"--{name}={value}" for name, value in group["rayStartParams"].items())
    process = psutil.Popen(
        [*prefix, "bash", "-c", f"ulimit -n 4096; ray start --block {flags} {own}"],
        env=os.environ | variables | _RAY_VARIABLES,
        stdout=subprocess.DEVNULL,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            for one in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.kill()
            process.wait()


@contextlib.contextmanager
def ready_pod(group, cache, address, flags, prefix=(), agent_port=None):
    """Use it within `isolated` only. As under KubeRay, a pod that ends is started again."""
    probe = container_of(group)["readinessProbe"]["httpGet"]
    url = f"http://{address}:{agent_port or probe['port']}{probe['path']}"
    for _ in range(3):
        with _running_pod(group, cache, f"{flags} --node-ip-address={address}", prefix) as pod:
            wait_until(lambda: pod.poll() is not None or status_of(url) == 200, 180)
            if pod.poll() is None:
                yield pod
                return
    raise AssertionError("The pod does not start.")


@contextlib.contextmanager
def ready_head(group, cache):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as logs:
        flags = f"--head --no-monitor --dashboard-host=0.0.0.0 --temp-dir={logs}"
        with ready_pod(group, cache, HEAD_ADDRESS, flags) as pod:
            yield pod


def status_of(url, **arguments):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, **arguments).status_code


def submit(service):
    config = yaml.safe_load(service["serveConfigV2"])
    httpx.put(APPLICATIONS, json=config, **_OPERATOR).raise_for_status()


def running_applications():
    applications = httpx.get(APPLICATIONS, **_OPERATOR).json()["applications"].values()
    states = [application["status"] for application in applications]
    assert "DEPLOY_FAILED" not in states, applications
    return states.count("RUNNING")
