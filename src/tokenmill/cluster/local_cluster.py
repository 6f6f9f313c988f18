"""A Ray cluster on this machine, on loopback and behind a token."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
from filelock import FileLock

from tokenmill.cluster.ray_internals import LOCAL_CLUSTER_VARIABLES, START_MODULE, STARTED_TEXT
from tokenmill.contracts.errors import ClusterError
from tokenmill.system.processes import module_command
from tokenmill.system.storage import home, write_atomically

_SECONDS_TO_START = 120
_SECONDS_TO_STOP = 10
_OBJECT_STORE_BYTES = 500_000_000


@dataclass(frozen=True)
class LocalCluster:
    address: str
    folder: str
    pid: int
    started: float
    """The process's creation time, which tells it from a later one with the same pid."""

    def environment(self) -> dict[str, str]:
        return _environment(Path(self.folder))

    def process(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.pid)
            is_ours = abs(process.create_time() - self.started) < 2
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def stop(self) -> None:
        """`ray stop` would end every cluster on this machine, so this ends our own processes."""
        if (leader := self.process()) is not None:
            processes = [leader, *leader.children(recursive=True)]
            leader.terminate()
            deadline = time.monotonic() + _SECONDS_TO_STOP
            while self.process() is not None and time.monotonic() < deadline:
                time.sleep(0.1)
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
        _record().unlink(missing_ok=True)


def start_lock() -> FileLock:
    home().mkdir(parents=True, exist_ok=True)
    return FileLock(home() / "cluster.lock")


def running_cluster() -> LocalCluster | None:
    """The local cluster, if it runs. The files of a dead one are removed."""
    try:
        cluster = LocalCluster(**json.loads(_record().read_text()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    if cluster.process() is None:
        cluster.stop()
        return None
    return cluster


def start_cluster(cpus: int) -> LocalCluster:
    # Ray puts sockets here, whose paths must be short.
    folder = Path(tempfile.mkdtemp(prefix="tokenmill-", dir="/tmp"))
    (folder / "token").write_text(secrets.token_hex(32))
    port, client_port = _free_ports(2)
    command = [*module_command(START_MODULE), "start", "--head", "--block"]
    command += [f"--port={port}", f"--num-cpus={cpus}", f"--temp-dir={folder}"]
    command += ["--node-ip-address=127.0.0.1", "--include-dashboard=false", "--disable-usage-stats"]
    command += [f"--object-store-memory={_OBJECT_STORE_BYTES}", "--include-log-monitor=false"]
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    command += [f"--ray-client-server-port={client_port}"]
    log = folder / "start.log"
    with log.open("w") as output:
        process = psutil.Popen(
            command,
            env=os.environ | _environment(folder) | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=folder,
            start_new_session=True,
        )
    cluster = LocalCluster(f"127.0.0.1:{port}", str(folder), process.pid, process.create_time())
    try:
        with write_atomically(_record()) as file:
            file.write(json.dumps(asdict(cluster)).encode())
        deadline = time.monotonic() + _SECONDS_TO_START
        while STARTED_TEXT not in (text := log.read_text(errors="replace")):
            if process.poll() is not None or time.monotonic() > deadline:
                raise ClusterError(f"Ray did not start:\n{text[-2000:]}")
            time.sleep(0.1)
    except BaseException:
        cluster.stop()
        raise
    return cluster


def _free_ports(count: int) -> list[int]:
    """Unused ports on loopback, since Ray's default ones may belong to another cluster."""
    with contextlib.ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def _record() -> Path:
    return home() / "cluster.json"


def _environment(folder: Path) -> dict[str, str]:
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(folder / "token"),
        **LOCAL_CLUSTER_VARIABLES,
    }
