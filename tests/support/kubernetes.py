"""Reads the manifest, and does to a pod template what KubeRay and the kubelet would."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import yaml

from tests.support.clusters import write_file
from tests.support.commands import tokenmill

NAMESPACE = "team"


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
def running_pod(group, secret, cache, flags, prefix=()):
    """`cache` stands in for the volume. Yields the process that would be the container's first."""
    variables = {
        name: value.replace("/cache", str(cache))
        for name, value in environment_of(group, secret).items()
    }
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    own = " ".join(f"--{name}={value}" for name, value in group["rayStartParams"].items())
    process = psutil.Popen(
        [*prefix, "bash", "-c", f"ulimit -n 4096; ray start --block {flags} {own}"],
        env=os.environ | variables,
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
