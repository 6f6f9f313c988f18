"""What silent connections and an unread stream cost a server with 64 descriptors and 2 GB."""

import argparse
import contextlib
import itertools
import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx
import psutil

from benchmarks import tables

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMITS = ["sh", "-c", 'ulimit -n 64 && ulimit -d 2000000 && exec "$@"', "sh"]
ADMIN_KEY = "admin"
SILENT_CONNECTIONS = 100
ETHERNET_SEGMENT_BYTES = 1460


class Server:
    def __init__(self, process: "subprocess.Popen[bytes]", log: Path) -> None:
        self.process, self.log = psutil.Process(process.pid), log
        while not (found := re.search(r"listening on (\S+)", log.read_text())):
            if process.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.1)
        self.url = httpx.URL(found[1])

    def client(self) -> httpx.Client:
        return httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def connect(self) -> socket.socket:
        """With Ethernet's segments, since loopback's give a connection megabytes of buffers."""
        connection = socket.socket()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, ETHERNET_SEGMENT_BYTES)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        connection.connect((self.url.host, self.url.port))
        return connection


@contextlib.contextmanager
def serving(timeout: float, threads: int) -> Iterator[Server]:
    command = [sys.executable, "-m", "tokenmill", "serve", MODEL, "--quantization", "q8"]
    command += ["--port", "0", "--threads", str(threads), "--speculative-mode", "disable"]
    command += ["--admin-key", ADMIN_KEY, "--client-timeout-seconds", str(timeout)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*LIMITS, *command], stderr=log) as process,
    ):
        try:
            yield Server(process, Path(log.name))
        finally:
            process.kill()


def measure(server: Server, name: str, trouble: Callable[[Server], str]) -> None:
    """Runs `trouble` beside a stream. The memory includes the KV cache that both fill."""
    gaps, sizes, is_over = [0.0], [server.process.memory_info().rss], threading.Event()
    body = {"prompt": "Once", "max_tokens": 200, "ignore_eos": True, "stream": True, "logprobs": 0}

    def stream() -> None:
        with server.client() as client:
            while not is_over.is_set():
                with client.stream("POST", "/v1/completions", json=body) as reply:
                    times = [time.perf_counter() for _ in reply.raise_for_status().iter_lines()]
                gaps.extend(later - earlier for earlier, later in itertools.pairwise(times))
                sizes.append(server.process.memory_info().rss)

    logged = len(server.log.read_text())
    bystander = threading.Thread(target=stream)
    bystander.start()
    try:
        time.sleep(0.5)
        outcome = trouble(server)
    finally:
        is_over.set()
        bystander.join()
    lines = server.log.read_text()[logged:].splitlines(keepends=True)
    warnings = [line for line in lines if " /v1/completions 200 " not in line]
    growth = (max(sizes) - sizes[0]) / 1e6
    tables.row(name, outcome, f"{growth:.0f}", f"{max(gaps):.2f}", len(warnings))


def nothing(server: Server) -> str:
    return "Only the stream ran"


def silent_connections(server: Server) -> str:
    with contextlib.ExitStack() as cleanup:
        client = cleanup.enter_context(server.client())
        start = time.perf_counter()
        crowd = [cleanup.enter_context(server.connect()) for _ in range(SILENT_CONNECTIONS)]
        client.get("/health").raise_for_status()
        health = time.perf_counter() - start
        for connection in crowd:
            connection.recv(1)
    closed = time.perf_counter() - start
    return f"`/health` answered after {health:.2f} s, all closed after {closed:.1f} s"


def unread_stream(server: Server) -> str:
    fields = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 400}
    fields |= {"stream": True, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    body = json.dumps(fields)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with server.connect() as connection:
        start = time.perf_counter()
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        while "POST /v1/chat/completions" not in server.log.read_text():
            time.sleep(0.1)
        was_reset = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0
    ending = "was dropped" if was_reset else "fitted the buffers, and ended"
    return f"It {ending} after {time.perf_counter() - start:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=float, default=5, help="--client-timeout-seconds")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    with serving(arguments.timeout, arguments.threads) as server:
        tables.header("Trouble", "Outcome", "More MB", "Longest pause, s", "Lines logged")
        measure(server, "No trouble", nothing)
        measure(server, f"{SILENT_CONNECTIONS} silent connections", silent_connections)
        measure(server, "An unread stream", unread_stream)
        with server.client() as client:
            headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
            client.post("/admin/unload", json={"model": MODEL}, headers=headers).raise_for_status()
        tables.note("The model was then unloaded.")


if __name__ == "__main__":
    main()
