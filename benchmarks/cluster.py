"""What Ray costs one replica, and what routing by prefix gains. It needs root, as the tests do."""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import tables
from benchmarks.tables import spread
from tests.support.checkpoints import SMOL
from tests.support.clusters import command, write_file
from tests.support.namespaces import isolated
from tests.support.servers import Clients, running_server
from tokenmill.loaders.sources.locate import locate

REPLY_TOKENS = 96
WORDS = ["river", "engine", "garden", "winter", "market", "castle", "signal", "forest", "harbor"]
ENTRY = {"model": SMOL, "quantization": "q8", "engine": {"speculative_mode": "disable"}}


def words(generator: random.Random, count: int) -> str:
    return " ".join(generator.choices(WORDS, k=count))


def timed_stream(server: Clients, prompt: str, tokens: int) -> float:
    """Seconds to the first token."""
    body = {"model": SMOL, "messages": [{"role": "user", "content": prompt}], "stream": True}
    body |= {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    start, arrivals = time.perf_counter(), []
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                arrivals.append(time.perf_counter())
                last = line
    assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "length"
    return arrivals[0] - start


def throughput(server: Clients, generator: random.Random, streams: int) -> float:
    prompts = [words(generator, 8) for _ in range(streams)]
    with ThreadPoolExecutor(streams) as pool:
        start = time.perf_counter()
        list(pool.map(lambda prompt: timed_stream(server, prompt, REPLY_TOKENS), prompts))
        return streams * REPLY_TOKENS / (time.perf_counter() - start)


def paired(
    measure: Callable[[Clients], float], ours: Clients, base: Clients, rounds: int
) -> tuple[list[float], list[float]]:
    results: dict[Clients, list[float]] = {ours: [], base: []}
    for number in range(rounds + 1):
        for server in (ours, base) if number % 2 else (base, ours):
            results[server].append(measure(server))
    return results[ours][1:], results[base][1:]


def compare_overhead(cluster: Clients, threads: int, rounds: int) -> None:
    generator = random.Random(0)
    flags = ["-q", "q8", "--threads", threads, "--speculative-mode", "disable"]
    with running_server(SMOL, *flags) as single:
        for streams in (1, 4):
            ours, base = paired(
                lambda server, n=streams: throughput(server, generator, n), cluster, single, rounds
            )
            shares = tables.ratios(ours, base)
            cells = spread(ours), spread(base), spread(shares, 2), tables.at_least(0.9, shares)
            tables.row(f"Tokens/s of {streams} at once", threads, *cells)
        ours, base = paired(
            lambda server: 1000 * timed_stream(server, words(generator, 8), 4),
            cluster,
            single,
            4 * rounds,
        )
        more = [a - b for a, b in zip(ours, base, strict=True)]
        cells = spread(ours), spread(base), f"{spread(more)} more", ""
        tables.row("Milliseconds to the first token", threads, *cells)


def cached_share(cluster: Clients, generator: random.Random) -> float:
    """Of the prompt tokens of twelve chats of five turns, three at a time."""

    def chat(texts: list[str]) -> list[tuple[int, int]]:
        messages, counts = [], []
        for text in texts:
            messages.append({"role": "user", "content": text})
            reply = cluster.client.chat.completions.create(
                model=SMOL, messages=messages, max_tokens=4, temperature=0
            )
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            counts.append(
                (reply.usage.prompt_tokens_details.cached_tokens, reply.usage.prompt_tokens)
            )
        return counts

    scripts = [[words(generator, 30) for _ in range(5)] for _ in range(12)]
    with ThreadPoolExecutor(3) as pool:
        counts = [pair for own in pool.map(chat, scripts) for pair in own]
    return sum(cached for cached, _ in counts) / sum(total for _, total in counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[2])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    locate(SMOL)
    with isolated(), tempfile.TemporaryDirectory() as folder:

        def deploy(**fields: object) -> Clients:
            path = write_file(Path(folder), ENTRY | fields)
            # An update starts its new replicas before the old ones stop, so both need room.
            cpus = 2 * max(2, *arguments.threads)
            return Clients(command("deploy", path, "--cpus", cpus).stdout.strip())

        try:
            tables.header("Figure", "Threads", "Behind Ray", "`tokenmill serve`", "Ratio", "Target")
            for threads in arguments.threads:
                compare_overhead(deploy(cpus=threads), threads, arguments.rounds)
            generator = random.Random(1)
            tables.header("Routing between two replicas", "Prompt tokens that come from the cache")
            for routing in ("prefix", "random"):
                share = cached_share(deploy(replicas=2, cpus=1, routing=routing), generator)
                tables.row(f"`{routing}`", f"{share:.0%}")
        finally:
            command("stop", "--all")


if __name__ == "__main__":
    main()
