"""A short request behind a long prompt: its first token, and what passing costs in throughput.

The same requests run twice. First each short one is sent while the long prompt is computed. Then
they all wait for its first token, which is the order of a first-come, first-served scheduler.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import tables
from benchmarks.tables import spread
from tokenmill import Engine, EngineConfig

SHORT_PROMPT, SHORT_REPLY, SHORT_REQUESTS = 4, 4, 4


def first_token_seconds(engine: Engine, length: int, reply: int) -> float:
    prompt = random.choices(range(1000, 20000), k=length)
    start = time.perf_counter()
    options = {"max_tokens": reply, "ignore_eos": True, "logprobs": 0, "stream": True}
    with engine.completions.create(prompt=prompt, **options) as stream:
        next(stream)
        seconds = time.perf_counter() - start
        list(stream)
    return seconds


def in_order(engine: Engine, length: int) -> tuple[float, float]:
    """The long prompt's seconds, and those of all requests."""
    start = time.perf_counter()
    long = first_token_seconds(engine, length, 1)
    with ThreadPoolExecutor(SHORT_REQUESTS) as pool:
        for _ in range(SHORT_REQUESTS):
            pool.submit(first_token_seconds, engine, SHORT_PROMPT, SHORT_REPLY)
    return long, time.perf_counter() - start


def passing(engine: Engine, length: int, expected: float) -> tuple[list[float], float]:
    """The short requests arrive spread over the long one. Returns their seconds, and the total."""
    start = time.perf_counter()
    with ThreadPoolExecutor(1 + SHORT_REQUESTS) as pool:
        long = pool.submit(first_token_seconds, engine, length, 1)
        shorts = []
        for _ in range(SHORT_REQUESTS):
            time.sleep(expected / (SHORT_REQUESTS + 1))
            shorts.append(pool.submit(first_token_seconds, engine, SHORT_PROMPT, SHORT_REPLY))
    long.result()
    return [short.result() for short in shorts], time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", default="q8")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    options = {"quantization": arguments.quantization, "threads": arguments.threads}
    longs, slowest, throughputs = [], [], []
    with Engine(arguments.model, engine_config=EngineConfig(verbose=False), **options) as engine:
        first_token_seconds(engine, 64, 8)
        for _ in range(arguments.rounds):
            long, ordered = in_order(engine, arguments.tokens)
            shorts, mixed = passing(engine, arguments.tokens, long)
            longs.append(long)
            slowest.append(max(shorts) / long)
            throughputs.append(ordered / mixed)
    tables.header("Figure", "Measured", "Target")
    tables.row("The long prompt alone, seconds", spread(longs, 1), "")
    label = "The slowest first token of a short request, as a share of that"
    tables.row(label, spread(slowest, 3), tables.at_most(0.1, slowest))
    label = "Throughput, over that of the same requests in order"
    tables.row(label, spread(throughputs, 2), tables.at_least(0.95, throughputs))


if __name__ == "__main__":
    main()
