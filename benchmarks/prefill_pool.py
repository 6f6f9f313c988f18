"""A stream's pauses beside a long prompt, on Ray, with and without a prefill pool. It needs root.

The usual gap is the median time between the stream's arrivals just before the prompt is sent.
Behind Ray, chunks travel in batches, and a batch counts as one arrival.
"""

import argparse
import contextlib
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks import tables
from benchmarks.tables import spread
from tests.support.checkpoints import SMOL
from tests.support.clusters import command, model_status, write_file
from tests.support.namespaces import isolated
from tests.support.servers import Clients
from tokenmill.loaders.sources.locate import locate

NAME = "model"
ENGINE = {"speculative_mode": "disable", "max_total_sequence_length": 32768}
SETUPS = {
    "One replica of 2 threads": {"cpus": 2},
    "A decode and a prefill replica of 1 thread each": {"cpus": 1, "prefill": {}},
}
USUAL_GAPS = 50
SECONDS_WITHIN_A_BATCH = 0.01
# A cluster's status has the counters that each replica reported last.
SECONDS_FOR_COUNTERS = 5


class Round(NamedTuple):
    usual_gap: float
    longest_pause: float
    prompt_seconds: float
    text: str


def arrivals(server: Clients) -> Iterator[float]:
    body = {"model": NAME, "prompt": "Once upon a time", "max_tokens": 8000, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True}
    last = 0.0
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        for _ in response.raise_for_status().iter_raw():
            if (now := time.perf_counter()) > last + SECONDS_WITHIN_A_BATCH:
                yield now
            last = now


def measure(server: Clients, prompt: list[int]) -> Round:
    body = {"model": NAME, "prompt": prompt, "max_tokens": 8, "temperature": 0}
    with contextlib.closing(arrivals(server)) as stream, ThreadPoolExecutor() as pool:
        before = list(islice(stream, 5, 6 + USUAL_GAPS))
        other = pool.submit(server.http.post, "/v1/completions", json=body, timeout=1800)
        beside = before[-1:]
        while not other.done():
            beside.append(next(stream))
    reply = other.result().raise_for_status().json()
    return Round(
        statistics.median(later - earlier for earlier, later in pairwise(before)),
        max(later - earlier for earlier, later in pairwise(beside)),
        beside[-1] - beside[0],
        reply["choices"][0]["text"],
    )


def check_transfers(server: Clients, expected: int) -> None:
    time.sleep(SECONDS_FOR_COUNTERS)
    counters = model_status(server, NAME)["counters"]
    assert counters["remote_prefills"] == expected, counters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--prompt-tokens", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    entry = {"name": NAME, "model": str(locate(arguments.model)), "quantization": "q8"}
    generator, texts = random.Random(0), set()
    prompts = [
        generator.choices(range(1000, 30000), k=arguments.prompt_tokens)
        for _ in range(arguments.rounds)
    ]
    gaps = ("Usual gap, ms", "Longest pause, ms", "Ratio", "Target")
    tables.header("Setup", *gaps, "The prompt's reply, s")
    for label, fields in SETUPS.items():
        with isolated(), tempfile.TemporaryDirectory() as folder:
            path = write_file(Path(folder), entry | fields | {"engine": ENGINE})
            try:
                server = Clients(command("deploy", path, "--cpus", 2).stdout.strip())
                rounds = [measure(server, prompt) for prompt in prompts]
                check_transfers(server, len(prompts) if "prefill" in fields else 0)
            finally:
                command("stop", "--all")
        texts.add(tuple(one.text for one in rounds))
        ratios = [one.longest_pause / one.usual_gap for one in rounds]
        columns = [
            spread([1000 * one.usual_gap for one in rounds]),
            spread([1000 * one.longest_pause for one in rounds]),
            spread(ratios, 2),
            tables.at_most(2, ratios) if "prefill" in fields else "",
            spread([one.prompt_seconds for one in rounds], 1),
        ]
        tables.row(label, *columns)
    assert len(texts) == 1, f"The replies differ: {texts}"


if __name__ == "__main__":
    main()
