"""The streams and tokens a second that the ingress carries from stand-in replicas. It needs root.

The replicas and the client share the machine with the ingress. So the last column divides the
tokens by the ingress's own CPU time, which gives what one process carries on a core of its own.
"""

import argparse
import asyncio
import json
import secrets
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import ray

from benchmarks import tables
from benchmarks.stand_in import TOKENS_A_SECOND, StandIn
from benchmarks.tables import spread
from tests.support.clusters import client_for_each_ingress, command, write_file
from tests.support.namespaces import isolated
from tokenmill.catalog.reading import entry_of
from tokenmill.cluster.connection import connect

NAME = "stand-in"
REPLY_TOKENS = 256
SECONDS_A_REPLY = REPLY_TOKENS / TOKENS_A_SECOND


@dataclass
class Received:
    tokens: int = 0
    streams: int = 0


async def stream_once(port: int, received: Received) -> None:
    """A bare socket, since an HTTP client would cost more CPU than the ingress does."""
    messages = [{"role": "user", "content": secrets.token_hex(200)}]
    fields = {"model": NAME, "messages": messages, "max_tokens": REPLY_TOKENS, "stream": True}
    body = json.dumps(fields)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write((head + body).encode())
        reply = b""
        while piece := await reader.read(1 << 16):
            received.tokens += piece.count(b"data: {")
            reply += piece
    finally:
        writer.close()
    assert reply.count(b" word") > REPLY_TOKENS, reply[-500:]
    received.streams += 1


async def measure(
    port: int, ingresses: list[psutil.Process], streams: int, seconds: float, rounds: int
) -> None:
    received = Received()

    async def keep_streaming(delay: float) -> None:
        await asyncio.sleep(delay)
        while not is_over:
            await stream_once(port, received)

    def totals() -> tuple[float, ...]:
        cpu = sum(sum(process.cpu_times()[:2]) for process in ingresses)
        return time.perf_counter(), cpu, received.tokens, received.streams

    # A replica's first request is slow, so a whole round goes untimed.
    await asyncio.gather(*(stream_once(port, Received()) for _ in range(streams)))
    is_over, windows = False, []
    delays = (number / streams * SECONDS_A_REPLY for number in range(streams))
    clients = asyncio.gather(*map(keep_streaming, delays))
    await asyncio.sleep(2 * SECONDS_A_REPLY)
    for _ in range(rounds):
        before = totals()
        await asyncio.sleep(seconds)
        windows.append([now - then for now, then in zip(totals(), before, strict=True)])
    is_over = True
    await clients

    columns = [
        spread([tokens / elapsed for elapsed, _, tokens, _ in windows]),
        spread([ended / elapsed for elapsed, _, _, ended in windows], 1),
        spread([cpu / elapsed for elapsed, cpu, _, _ in windows], 2),
        spread([tokens / cpu for _, cpu, tokens, _ in windows]),
    ]
    tables.row(len(ingresses), streams, f"{streams * TOKENS_A_SECOND:,}", *columns)


def start_stand_ins(replicas: int) -> None:
    connect(None)
    from tokenmill.cluster.deploying import Rollout
    from tokenmill.cluster.deployments import pool_app
    from tokenmill.cluster.naming import app_of
    from tokenmill.cluster.ray_internals import submit_applications

    variables = {"PYTHONPATH": str(Path(__file__).parents[1])}
    fields = {"model": NAME, "replicas": replicas, "cpus": 0, "max_ongoing_requests": 1024}
    fields |= {"runtime_env": {"env_vars": variables}}
    submit_applications({app_of(NAME): pool_app(StandIn, {"entry": fields})})
    Rollout([entry_of(fields)], {}).finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=32)
    parser.add_argument("--ingress-replicas", type=int, default=1)
    parser.add_argument("--streams", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with isolated(), tempfile.TemporaryDirectory() as folder:
        no_models = write_file(Path(folder))
        try:
            count = arguments.ingress_replicas
            url = command("deploy", no_models, "--ingress-replicas", count).stdout.strip()
            with client_for_each_ingress(url, count) as clients:
                port, ingresses = urlsplit(url).port, list(map(psutil.Process, clients))
            start_stand_ins(arguments.replicas)
            tokens = ("Tokens/s offered", "Tokens/s carried")
            costs = ("Streams ended/s", "Cores that the ingress uses", "Tokens a CPU second")
            tables.header("Ingress replicas", "Open streams", *tokens, *costs)
            for streams in arguments.streams:
                asyncio.run(measure(port, ingresses, streams, arguments.seconds, arguments.rounds))
        finally:
            ray.shutdown()  # A driver that outlives its cluster hangs as it reports an error.
            command("stop", "--all")


if __name__ == "__main__":
    main()
